package exec

import (
	"cmp"
	"runtime"
	"runtime/debug"
	"time"
	"unsafe"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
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
	host    hostJob
	backend kernel.Backend
	rates   rates

	// These are kept from one expert to the next, for their memory.
	ffn      kernel.FFN
	op       kernel.Experts
	ops      []kernel.Op
	launches []device.Kernel
	scratch  []byte
	joined   []byte // parts that lie in two pieces of a file
}

// cores poses as a CPU of so many threads.
type cores struct {
	device.Device
	threads int
}

func (c cores) Info() device.Info { return device.Info{Kind: device.CPU, Processors: c.threads} }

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
	s := &sharer{core: c, team: team.New(threads, shareSpin), backend: cpu.New(cores{threads: threads})}
	s.host, s.ops = hostJob{s.team.NewJob(false)}, []kernel.Op{&s.op}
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
func (s *sharer) compute(st *step, p *pass) {
	start, order := time.Now(), Values[int32](p.order.Bytes)
	for _, expert := range st.diverted {
		n := 0
		for pair, e := range Values[kernel.Entry](p.ids.Bytes) {
			if e.Expert() == expert {
				order[n] = int32(pair)
				n++
			}
		}
		st.run.Fail(s.run(st, p, expert, n))
	}
	s.rates.computed(len(st.diverted)*p.layer.cached.Slot.Size(), time.Since(start))
}

// run computes an expert for the first n pairs of the pass's order.
func (s *sharer) run(st *step, p *pass, expert, n int) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil { // as when the file has shrunk
			err = errors.Wrap(team.PanicError(cause), "computing an expert on the CPU from its mapped file")
		}
	}()
	l, mail := p.layer, &st.plan.mailbox
	s.op = kernel.Experts{
		FFN: &s.ffn, Groups: append(s.op.Groups[:0], kernel.Group{Count: n}), Pairs: hostAddress(p.order.Bytes),
		X: hostAddress(mail.x.Bytes), Out: hostAddress(mail.results.Bytes),
		Tokens: p.rows.Len(), TopK: l.Routing.TopK, Exact: l.exact, Decode: true,
	}
	s.locate(st.claim, l, expert)
	s.scratch = room(s.scratch, s.backend.Scratch(s.ops))
	if s.launches, err = s.backend.Lower(s.launches[:0], s.ops, kernel.Workspace{Scratch: hostAddress(s.scratch)}); err != nil {
		return err
	}
	s.launches[0].Run(s.host)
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

// locate makes s.ffn find an expert's parts where they lie, in a slot at address zero.
func (s *sharer) locate(claim *memory.Claim, l *Layer, expert int) {
	address := func(part moe.Part) int {
		pieces := claim.Pinned(memory.ExpertKey{Layer: l.index, Expert: expert}, int(part))
		if len(pieces) == 1 {
			return int(hostAddress(pieces[0].Bytes))
		}
		s.joined = room(s.joined, l.cached.Slot.Size())
		joined := s.joined[l.cached.Slot.Offset(int(part)):][:0]
		for _, piece := range pieces {
			joined = append(joined, piece.Bytes...)
		}
		return int(hostAddress(joined))
	}
	move := func(p *kernel.Projection, matrix, bias moe.Part) {
		if p.Offset = address(matrix); p.BiasOffset >= 0 {
			p.BiasOffset = address(bias)
		}
	}
	s.ffn = l.ffn
	move(&s.ffn.Gate, moe.Gate, moe.GateBias)
	move(&s.ffn.Up, moe.Up, moe.UpBias)
	move(&s.ffn.Down, moe.Down, moe.DownBias)
}
