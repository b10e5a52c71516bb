package ops

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/ops/internal/exec"
	"github.com/sluice/sluice/streams"
)

// A Machine is a TapeMachine that can run device values. It frees each after its last use, keeps
// one stream for a whole run, and can be cancelled. Like a TapeMachine, it and its graph belong to
// one goroutine at a time.
type Machine struct {
	tape     gorgonia.VM // nil once closed
	schedule schedule
	id       uint64
	finished bool // the tape has run since the last Reset
	progress func(done, total int)

	// The state of a run.
	ctx     context.Context
	runs    []runtimeRun
	next    int             // the step to come
	results []*deviceTensor // of each step
	tensors []*deviceTensor // all that were made
	err     error           // the first that a step met
}

type runtimeRun struct {
	rt  *Runtime
	run *exec.Run
}

var (
	_             gorgonia.VM = (*Machine)(nil)
	lastMachineID atomic.Uint64
)

// NewMachine compiles g, with any options of a TapeMachine. It refuses whatever would touch device
// memory from the host or give a wrong result, with an error that names the node and the remedy.
func NewMachine(g *gorgonia.ExprGraph, opts ...gorgonia.VMOpt) (m *Machine, err error) {
	defer func() {
		if p := recover(); p != nil { // how NewTapeMachine reports a graph that does not compile
			m, err = nil, errors.Errorf("compiling the graph: %v", p)
		}
	}()
	s, err := newSchedule(g)
	if err != nil {
		return nil, err
	}
	if len(opts) == 0 {
		// With no logger, watching every node logs nothing, and spares the tape machine several
		// lookups at each instruction to learn whether its node is watched.
		opts = []gorgonia.VMOpt{gorgonia.WithWatchlist()}
	}
	tape := gorgonia.NewTapeMachine(g, opts...)
	if err := s.checkOptions(tape); err != nil {
		return nil, err
	}
	return &Machine{tape: tape, schedule: s, id: lastMachineID.Add(1), results: make([]*deviceTensor, len(s.steps))}, nil
}

// Run runs the graph from its start. If ctx ends first, Run returns its error soon after, and the
// machine, the runtime and any [KVCache] are as they were before.
func (m *Machine) Run(ctx context.Context) error {
	if m.tape == nil {
		return errors.Wrap(device.ErrClosed, "the machine is closed")
	}
	if err := cmp.Or(ctx.Err(), m.schedule.checkInputs()); err != nil {
		return err
	}
	m.Reset()
	m.ctx, m.next, m.err = ctx, 0, nil
	m.schedule.attach(m)
	defer m.schedule.attach(nil)

	err := m.tape.RunAll()
	var failure interface {
		Node() *gorgonia.Node
		Err() error
	}
	if errors.As(err, &failure) { // it has no Unwrap
		err = cmp.Or(m.err, failure.Err())
	}
	err = m.end(err)
	m.finished = err == nil
	return err
}

// OnProgress has runs tell f how many of this package's ops they have queued; nil ends that. With
// a long input the count waits for the device at each MoE layer, so it suits a progress bar.
func (m *Machine) OnProgress(f func(done, total int)) { m.progress = f }

// end frees what is left of a run, and waits for its work.
func (m *Machine) end(err error) error {
	for _, t := range m.tensors {
		t.free()
	}
	for _, r := range m.runs {
		r.run.Fail(err)
		err = r.run.End()
	}
	clear(m.results)
	clear(m.tensors)
	m.ctx, m.runs, m.tensors = nil, m.runs[:0], m.tensors[:0]
	return err
}

// RunAll is Run without a context. As on a TapeMachine, once it has succeeded it does nothing until
// Reset.
func (m *Machine) RunAll() error {
	if m.finished {
		return nil
	}
	return m.Run(context.Background())
}

// Reset readies the machine for another RunAll.
func (m *Machine) Reset() {
	if m.finished = false; m.tape != nil {
		m.tape.Reset()
	}
}

// Close releases the machine. It holds no device memory between runs.
func (m *Machine) Close() error {
	tape := m.tape
	if m.tape, m.finished = nil, false; tape == nil {
		return nil
	}
	return tape.Close()
}

// run returns the work in progress on rt, which begins when an op first asks.
func (m *Machine) run(rt *Runtime) (*exec.Run, error) {
	for _, r := range m.runs {
		if r.rt == rt {
			return r.run, nil
		}
	}
	r, err := rt.core.Begin(m.ctx, streams.Hints{Workload: streams.Long, Owner: m.id})
	if err == nil {
		m.runs = append(m.runs, runtimeRun{rt, r})
	}
	return r, err
}

// step evaluates the next node of the schedule, whose op is o or, if that is nil, a stock one. It
// then frees the values that nothing later reads.
func (m *Machine) step(o *op, evaluate func() (gorgonia.Value, error)) (gorgonia.Value, error) {
	if m.next >= len(m.schedule.steps) || m.schedule.steps[m.next].op != o {
		return nil, errors.New("the tape does not follow the graph that the machine was made for")
	}
	s := &m.schedule.steps[m.next]
	result, err := evaluate()
	if err == nil && s.feedsStock && elements(result.Shape()) == 0 {
		err = errNoTokens
	}
	m.results[m.next], _ = result.(*deviceTensor)
	m.next++
	for _, i := range s.frees {
		if t := m.results[i]; t != nil {
			t.free()
		}
	}
	for _, r := range m.runs {
		r.run.Fail(err)
		r.run.Settle()
		err = r.run.Err()
	}
	if err != nil {
		m.err = cmp.Or(m.err, errors.Wrap(err, s.node.Op().String()))
		return nil, err
	}
	if m.progress != nil {
		m.progress(m.next, len(m.schedule.steps))
	}
	return result, nil
}

// negating reports whether the next step is a stock negation.
func (m *Machine) negating() bool {
	return m.next < len(m.schedule.steps) && classify(m.schedule.steps[m.next].node) == negation
}

// newTensor wraps a new reference to v, which lasts until the end of the run at most.
func (m *Machine) newTensor(rt *Runtime, r *exec.Run, v value, dtype tensor.Dtype) *deviceTensor {
	s := &m.schedule.steps[m.next]
	if s.header == nil || s.header.Dtype() != dtype || !slices.Equal(s.header.Shape(), v.shape) {
		s.header = new(tensor.Dense)
		tensor.Of(dtype)(s.header)
		tensor.WithShape(v.shape...)(s.header)
		tensor.WithEngine(rt.engine)(s.header)
	}
	t := &deviceTensor{Dense: s.header, value: v.retain(), rt: rt, machine: m, run: r}
	m.tensors = append(m.tensors, t)
	return t
}
