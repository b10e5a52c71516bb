package exec

import (
	"cmp"
	"runtime"
	"runtime/debug"
	"time"
	"unsafe"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/kernel/cpu"
	"github.com/sluice/sluice/internal/sys/team"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/moe"
)

// shareSpin keeps the CPU's workers awake from one layer that misses to the next. Then they sleep.
const shareSpin = time.Millisecond

// Sharing says whether the CPU computes some of the experts that a discrete device misses.
type Sharing int

// The ways to share.
const (
	ShareIfFaster Sharing = iota
	ShareAlways
	ShareNever
)

// A sharer is the CPU as a second computer of a step's misses. Whoever has the cache's claim has it too.
// The nil sharer takes none.
type sharer struct {
	core    *Core
	team    *team.Team
	threads int // of the team, with the caller
	host    hostJob
	cpu     *cpu.Diverted
	rates   rates
	steps   uint32    // so far
	began   time.Time // the present one

	// These are kept from one pass to the next, for their memory.
	op      kernel.Experts
	ffns    []kernel.FFN
	scratch []byte
	joined  [][]byte // parts that lie in two pieces of a file
	joins   int      // of those, how many the pass uses
}

// A hostJob is the [device.Host] of kernels whose addresses come from hostAddress.
type hostJob struct{ *team.Job }

// Bytes finds mapped and pinned memory, and the sharer's own, which it keeps alive.
//
//go:nocheckptr
func (hostJob) Bytes(p device.Ptr, n int) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, uintptr(p))), n)
}

func hostAddress(b []byte) device.Ptr {
	return device.Ptr(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}

func newSharer(c *Core) *sharer {
	if c.info.Integrated || c.cfg.Sharing == ShareNever {
		return nil
	}
	// A worker that has to wait for a core holds up all the others, so by default some are left free.
	available := runtime.GOMAXPROCS(0)
	threads := min(cmp.Or(c.cfg.Threads, max(available-1-available/16, 1)), available)
	s := &sharer{core: c, team: team.New(threads, shareSpin), threads: threads, rates: newRates()}
	s.host = hostJob{s.team.NewJob(false)}
	s.cpu = cpu.NewDiverted(s.host, threads)
	return s
}

func (s *sharer) close() {
	if s != nil {
		s.team.Close()
	}
}

// takes reports whether the CPU computes a layer's experts to the same bits as the device.
func (s *sharer) takes(l *Layer) bool {
	return s != nil && (s.core.info.Kind == device.CPU || kernel.SameEverywhere(&l.ffn, l.exact))
}

// compute does the pairs of a pass that its log leaves to the CPU.
func (s *sharer) compute(st *step, p *pass) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil { // as when the file has shrunk
			err = errors.Wrap(team.PanicError(cause), "computing an expert on the CPU from its mapped file")
		}
	}()
	start, l, mail := time.Now(), p.layer, &st.plan.mailbox
	s.op = kernel.Experts{
		FFN: &l.ffn, Groups: s.op.Groups[:0], Pairs: hostAddress(p.order.Bytes),
		X: hostAddress(mail.x.Bytes), Out: hostAddress(mail.results.Bytes),
		Tokens: p.rows.Len(), TopK: l.Routing.TopK, Exact: l.exact, Decode: true,
	}
	s.ffns, s.joins = s.ffns[:0], 0
	order := Values[int32](p.order.Bytes)[:0]
	for _, expert := range st.diverted {
		first := len(order)
		for pair, e := range Values[kernel.Entry](p.ids.Bytes) {
			if e.Expert() == expert {
				order = append(order, int32(pair))
			}
		}
		s.op.Groups = append(s.op.Groups, kernel.Group{First: first, Count: len(order) - first})
		s.ffns = append(s.ffns, s.locate(st.claim, l, expert))
	}
	s.scratch = room(s.scratch, s.cpu.Scratch(&s.op))
	s.cpu.Run(&s.op, s.ffns, s.scratch)
	s.rates.computed(st.gathered, len(st.diverted), l.cached.Slot.Size(), time.Since(start))
	return nil
}

// room returns at least n bytes, which start at a multiple of the device's alignment: b, if it has them.
func room(b []byte, n int) []byte {
	if len(b) >= n {
		return b
	}
	b = make([]byte, n+device.Alignment)
	return b[-hostAddress(b)%device.Alignment:]
}

// locate returns an FFN that finds an expert's parts where they lie, from a slot at address zero.
func (s *sharer) locate(claim *memory.Claim, l *Layer, expert int) kernel.FFN {
	address := func(part moe.Part) int {
		return int(hostAddress(s.join(claim.Pinned(memory.ExpertKey{Layer: l.index, Expert: expert}, int(part)))))
	}
	move := func(p *kernel.Projection, matrix, bias, scales moe.Part) {
		if p.Offset = address(matrix); p.BiasOffset >= 0 {
			p.BiasOffset = address(bias)
		}
		if quant.Apart(p.Type) {
			p.ScalesOffset = address(scales)
		}
	}
	ffn := l.ffn
	move(&ffn.Gate, moe.Gate, moe.GateBias, moe.GateScales)
	move(&ffn.Up, moe.Up, moe.UpBias, moe.UpScales)
	move(&ffn.Down, moe.Down, moe.DownBias, moe.DownScales)
	return ffn
}

// join returns the bytes of a part, which last until the next pass. One thread would take longer to copy
// its pieces together than all take to compute the expert.
func (s *sharer) join(pieces []device.Pinned) []byte {
	const chunk = 64 << 10
	if len(pieces) == 1 {
		return pieces[0].Bytes
	}
	size := 0
	for _, piece := range pieces {
		size += len(piece.Bytes)
	}
	if s.joins == len(s.joined) {
		s.joined = append(s.joined, nil)
	}
	whole := room(s.joined[s.joins], size)
	s.joined[s.joins], s.joins = whole, s.joins+1
	rest := whole
	for _, piece := range pieces {
		to, from := rest[:len(piece.Bytes)], piece.Bytes
		s.host.Parallel((len(to)+chunk-1)/chunk, func(i, _ int) { copy(to[i*chunk:min((i+1)*chunk, len(to))], from[i*chunk:]) })
		rest = rest[len(to):]
	}
	return whole
}
