package cuda

import (
	"slices"
	"sync"
	"unsafe"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// A lowering turns one list of operations into launches.
type lowering struct {
	*backend
	ops      []kernel.Op
	accesses []access // one for each of ops
	ws       kernel.Workspace

	sizing      bool // only scratchUsed is wanted
	scratchUsed int  // by the operation being lowered

	kernels []device.Kernel
}

var lowerings = sync.Pool{New: func() any { return new(lowering) }}

func (b *backend) begin(ops []kernel.Op) *lowering {
	l := lowerings.Get().(*lowering)
	l.backend, l.ops = b, ops
	for _, op := range ops {
		l.accesses = append(l.accesses, access{})
		l.accesses[len(l.accesses)-1].describe(op)
	}
	return l
}

func (l *lowering) end() {
	*l = lowering{accesses: l.accesses[:0]}
	lowerings.Put(l)
}

// run visits the operations in order. Lowering one may take later ones along, or delay it until a
// later one takes it along.
func (l *lowering) run() error {
	for i, op := range l.ops {
		if l.accesses[i].state != waiting {
			continue
		}
		l.scratchUsed = 0
		if !l.lowerSequence(i) && !l.lowerWeights(i) {
			return errors.Wrapf(kernel.ErrNoKernel, "%T on CUDA", op)
		}
		if l.accesses[i].state == waiting {
			l.take(i)
		}
	}
	return nil
}

// scratch returns n bytes that belong to the operation being lowered. The next one reuses them.
func (l *lowering) scratch(n int) device.Ptr {
	p := l.ws.Scratch.Add(l.scratchUsed)
	l.scratchUsed += roundUp(n, device.Alignment)
	return p
}

const (
	maxGridRows = 1<<16 - 1 // in the second and third dimensions
	counters    = kernel.CounterBytes / 4
)

// shape is the geometry of a launch. A zero in grid counts as one.
type shape struct {
	grid    [3]int
	threads int
	shared  int // dynamic shared memory, in bytes
}

// launch appends a launch of the kernel called name. P has the layout of the kernel's struct, and
// no Go pointers. The kernel must call await_inputs: see common.cuh.
func launch[P any](l *lowering, m *device.Module, name string, s shape, params *P) {
	if l.sizing {
		return
	}
	raw := unsafe.Slice((*byte)(unsafe.Pointer(params)), unsafe.Sizeof(*params))
	n := len(l.kernels)
	l.kernels = slices.Grow(l.kernels, 1)[:n+1]
	k := &l.kernels[n]
	*k = device.Kernel{
		Name: name, Module: m, Grid: s.grid, Block: [3]int{s.threads}, Shared: s.shared,
		Params: append(k.Params[:0], raw...), Overlap: l.overlaps(),
	}
}

func ceilDiv(n, d int) int { return (n + d - 1) / d }

func roundUp(n, d int) int { return ceilDiv(n, d) * d }

// flag is a bool as kernels take it.
func flag(b bool) int32 {
	if b {
		return 1
	}
	return 0
}

// activation is the twin of Activation in common.cuh.
type activation struct {
	function     int32
	alpha, limit float32
}

func activationOf(a kernel.Activation) activation {
	if a.Function == kernel.ClampedSiLU {
		a.Alpha = 1
	}
	return activation{int32(a.Function), a.Alpha, a.Limit}
}
