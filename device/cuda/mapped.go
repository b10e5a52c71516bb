//go:build gpu

package cuda

import (
	"encoding/binary"
	"slices"
	"sync"

	"github.com/sluice/sluice/device"
)

// inlineLimit is the largest copy that the driver may make by reading the source with the CPU. If
// that source is a file that has shrunk, the fault is inside C and kills the process. The GPU reads
// the pages that were pinned, which outlive the file, so such copies go through a kernel instead.
const inlineLimit = 64 << 10

// Each thread copies one byte.
const copyPTX = `
.version 7.8
.target sm_75
.address_size 64
.visible .entry copy_mapped(.param .align 8 .b8 transfer[24]) {
	.reg .u64 %dst, %src, %n, %i;
	.reg .u32 %block, %width, %thread, %byte;
	.reg .pred %past;
	ld.param.u64 %dst, [transfer];
	ld.param.u64 %src, [transfer+8];
	ld.param.u64 %n, [transfer+16];
	mov.u32 %block, %ctaid.x;
	mov.u32 %width, %ntid.x;
	mov.u32 %thread, %tid.x;
	mad.lo.u32 %thread, %block, %width, %thread;
	cvt.u64.u32 %i, %thread;
	setp.ge.u64 %past, %i, %n;
	@%past ret;
	add.u64 %src, %src, %i;
	add.u64 %dst, %dst, %i;
	ld.global.u8 %byte, [%src];
	st.global.u8 [%dst], %byte;
	ret;
}`

var copyModule = &device.Module{Name: "copy", PTX: func() (string, error) { return copyPTX, nil }}

func copyKernel(t device.Transfer) device.Kernel {
	const threads = 256
	params := binary.LittleEndian.AppendUint64(make([]byte, 0, 24), uint64(t.Dst))
	params = binary.LittleEndian.AppendUint64(params, uint64(t.Src))
	return device.Kernel{
		Name: "copy_mapped", Module: copyModule, Params: binary.LittleEndian.AppendUint64(params, uint64(t.Bytes)),
		Grid: [3]int{(t.Bytes + threads - 1) / threads}, Block: [3]int{threads},
	}
}

// mappings are the ranges that a device has registered.
type mappings struct {
	mu   sync.RWMutex
	live []device.Pinned
}

func (m *mappings) add(mem device.Pinned) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.live = append(m.live, mem)
}

func (m *mappings) remove(p device.Ptr) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.live = slices.DeleteFunc(m.live, func(mem device.Pinned) bool { return mem.Ptr == p })
}

// needsKernel reports whether t is too small to leave to the driver: see inlineLimit.
func (m *mappings) needsKernel(t device.Transfer) bool {
	if t.Bytes == 0 || t.Bytes > inlineLimit {
		return false
	}
	m.mu.RLock()
	defer m.mu.RUnlock()
	return slices.ContainsFunc(m.live, func(mem device.Pinned) bool {
		return mem.Ptr <= t.Src && t.Src.Add(t.Bytes) <= mem.Ptr.Add(len(mem.Bytes))
	})
}
