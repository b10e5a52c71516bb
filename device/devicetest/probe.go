package devicetest

import (
	"encoding/binary"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/sluice/sluice/device"
)

// A probe is the one kernel that the conformance suite needs, for both kinds of device. It waits
// until the word at Gate is not zero, if there is a Gate, and then sets Dst[i] = 3*Src[i] + Add
// for N words. Probes with different Add do not commute, so a result shows the order they ran in.
type probe struct {
	Dst, Src, Gate device.Ptr
	N, Add         uint32
}

const (
	probeBlock = 128
	// gateLimit is when a probe stops waiting, so that a broken device fails a test and does not hang it.
	gateLimit = 5 * time.Second
)

func (p probe) kernel() device.Kernel {
	params, _ := binary.Append(nil, binary.LittleEndian, p) // cannot fail on fields of fixed size
	return device.Kernel{
		Name: "probe", Run: p.run, Module: probeModule, Params: params,
		Grid: [3]int{p.blocks()}, Block: [3]int{probeBlock},
	}
}

func (p probe) blocks() int { return (int(p.N) + probeBlock - 1) / probeBlock }

func (p probe) run(h device.Host) {
	if p.Gate != 0 {
		gate := &words(h.Bytes(p.Gate, 4))[0]
		for start := time.Now(); atomic.LoadUint32(gate) == 0 && time.Since(start) < gateLimit; {
			time.Sleep(50 * time.Microsecond)
		}
	}
	h.Parallel(p.blocks(), func(block, _ int) {
		dst, src := words(h.Bytes(p.Dst, 4*int(p.N))), words(h.Bytes(p.Src, 4*int(p.N)))
		for i := block * probeBlock; i < min(len(dst), (block+1)*probeBlock); i++ {
			dst[i] = 3*src[i] + p.Add
		}
	})
}

func words(b []byte) []uint32 {
	return unsafe.Slice((*uint32)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/4)
}

var probeModule = &device.Module{Name: "devicetest", PTX: func() (string, error) { return probePTX, nil }}

const probePTX = `
.version 7.0
.target sm_75
.address_size 64

.visible .entry probe(.param .align 8 .b8 p[32]) {
	.reg .pred %stop;
	.reg .u32 %n, %add, %i, %block, %thread, %word;
	.reg .u64 %dst, %src, %gate, %deadline, %now, %offset;

	ld.param.u64 %dst, [p];
	ld.param.u64 %src, [p+8];
	ld.param.u64 %gate, [p+16];
	ld.param.u32 %n, [p+24];
	ld.param.u32 %add, [p+28];

	setp.eq.u64 %stop, %gate, 0;
	@%stop bra WORK;
	mov.u64 %deadline, %globaltimer;
	add.u64 %deadline, %deadline, 5000000000;
WAIT:
	ld.acquire.sys.global.u32 %word, [%gate];
	mov.u64 %now, %globaltimer;
	setp.ne.u32 %stop, %word, 0;
	setp.gt.or.u64 %stop, %now, %deadline, %stop;
	@!%stop bra WAIT;
WORK:
	mov.u32 %block, %ctaid.x;
	mov.u32 %thread, %tid.x;
	mad.lo.u32 %i, %block, 128, %thread;
	setp.ge.u32 %stop, %i, %n;
	@%stop ret;
	mul.wide.u32 %offset, %i, 4;
	add.u64 %src, %src, %offset;
	add.u64 %dst, %dst, %offset;
	ld.global.u32 %word, [%src];
	mad.lo.u32 %word, %word, 3, %add;
	st.global.u32 [%dst], %word;
	ret;
}
`
