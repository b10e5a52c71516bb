package exec

import (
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

// shareSpin keeps the CPU's workers awake from one layer that misses to the next.
const shareSpin = 2 * time.Millisecond

// A sharer is the CPU as a second computer of a token's misses, beside a discrete device.
type sharer struct {
	team    *team.Team
	backend kernel.Backend
}

// cores poses as a CPU of so many threads.
type cores struct {
	device.Device
	threads int
}

func (c cores) Info() device.Info { return device.Info{Kind: device.CPU, Processors: c.threads} }

func newSharer() *sharer {
	threads := max(runtime.GOMAXPROCS(0)*5/8, 1) // more would slow the thread that launches kernels
	return &sharer{team.New(threads, shareSpin), cpu.New(cores{threads: threads})}
}

func (s *sharer) close() {
	if s != nil {
		s.team.Close()
	}
}

// shares reports whether the CPU may compute some experts of a step of so many tokens.
func (r *Run) shares(tokens int) bool { return r.core.sharer != nil && tokens == 1 }

// exportInput lists a kernel that brings the step's input to the host. As with the ids, the host
// sees the values arrive, and needs no event.
func (s *step) exportInput() {
	clearPosts(s.hostX.Bytes)
	s.run.Push(&kernel.Scale{X: s.x, Out: s.hostX.Ptr, N: s.layer.Hidden, Factor: 1})
}

// divert computes on the CPU whichever misses the lease will part with. It returns the kernels that
// bring their results to the device.
func (s *step) divert(lease *memory.Lease) (imports []kernel.Op) {
	r, hidden := s.run, s.layer.Hidden
	for r.err == nil {
		expert, parts, err := lease.Divert()
		if !r.ok(err) || parts == nil {
			break
		}
		op := kernel.Experts{
			FFN: inPlace(s.layer.ffn, parts), Groups: s.groups([]memory.Placed{{Expert: expert}}),
			X: hostAddress(s.hostX.Bytes), Tokens: 1, TopK: s.layer.Routing.TopK, Exact: r.core.cfg.Exact,
		}
		s.awaitPosts(s.hostX.Bytes) // which also shows that the device has read the last step's results
		results := r.computeOnHost(&op)
		for _, g := range op.Groups {
			at := 4 * g.First * hidden
			imports = append(imports, &kernel.Scale{X: results.Add(at), Out: s.results.Add(at), N: hidden, Factor: 1})
		}
	}
	return imports
}

// inPlace returns an FFN that finds its parts where they lie, in a slot at address zero.
func inPlace(f kernel.FFN, parts [][]byte) *kernel.FFN {
	move := func(p *kernel.Projection, matrix, bias moe.Part) {
		if p.Offset = int(hostAddress(parts[matrix])); p.BiasOffset >= 0 {
			p.BiasOffset = int(hostAddress(parts[bias]))
		}
	}
	move(&f.Gate, moe.Gate, moe.GateBias)
	move(&f.Up, moe.Up, moe.UpBias)
	move(&f.Down, moe.Down, moe.DownBias)
	return &f
}

func hostAddress(b []byte) device.Ptr {
	return device.Ptr(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}

// A hostJob is the [device.Host] of kernels whose addresses come from hostAddress.
type hostJob struct{ *team.Job }

func (hostJob) Bytes(p device.Ptr, n int) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, uintptr(p))), n)
}

// A hostDesk is what a run needs to compute on the CPU. It is made when first needed.
type hostDesk struct {
	job    *team.Job
	memory *memory.PinnedBuffer // results, and then scratch
}

func (d *hostDesk) close() error {
	if d.memory == nil {
		return nil
	}
	return d.memory.Close()
}

// computeOnHost runs op, but for its Out, and returns where the device finds the results.
func (r *Run) computeOnHost(op *kernel.Experts) device.Ptr {
	d, backend, ops := &r.host, r.core.sharer.backend, []kernel.Op{op}
	results := aligned(4 * op.TopK * op.FFN.Down.Rows)
	if !r.fitHostDesk(results + backend.Scratch(ops)) {
		return 0
	}
	op.Out = hostAddress(d.memory.Bytes())
	launches, err := backend.Lower(nil, ops, kernel.Workspace{Scratch: op.Out.Add(results)})
	if r.ok(err) {
		r.Fail(errors.Wrap(d.run(launches), "computing an expert on the CPU from its mapped file"))
	}
	return d.memory.DevicePtr()
}

func (r *Run) fitHostDesk(n int) bool {
	d, held := &r.host, 0
	if d.job == nil {
		d.job = r.core.sharer.team.NewJob(false)
	}
	if d.memory != nil {
		held = len(d.memory.Bytes())
	}
	if r.err == nil && held < n {
		if larger, err := memory.NewPinnedBuffer(r.core.dev, n); r.ok(err) {
			r.core.staged.Add(int64(n - held))
			r.Fail(d.close())
			d.memory = larger
		}
	}
	return r.err == nil
}

// run turns a fault, as when the file has shrunk, into an error.
func (d *hostDesk) run(launches []device.Kernel) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if p := recover(); p != nil {
			err = team.PanicError(p)
		}
	}()
	for _, k := range launches {
		k.Run(hostJob{d.job})
	}
	return nil
}
