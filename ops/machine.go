package ops

import (
	"cmp"
	"context"
	"sync/atomic"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/ops/internal/exec"
	"github.com/sluice/sluice/streams"
)

// A Machine is a TapeMachine that can run device values. It frees each after its last use, keeps
// one stream for a whole run, and can be cancelled. Like a TapeMachine, it and its graph belong to
// one goroutine at a time.
//
// A graph that stays on the device from its inputs to its results needs no tape. To decode, such a graph
// is planned once for each size of batch, and a run is then one launch.
type Machine struct {
	schedule schedule
	program  *program    // or else
	tape     gorgonia.VM // the graph needs one
	id       uint64
	closed   bool
	finished bool // the graph has run since the last Reset
	progress func(done, total int)

	// The state of a run.
	ctx    context.Context
	queues []runtimeQueue
	err    error // the first that an op met

	// That of a run on the tape.
	next    int             // the turn to come
	results []*deviceTensor // of each turn
	tensors []*deviceTensor // all that were made
}

type runtimeQueue struct {
	rt *Runtime
	*exec.Queue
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
	m = &Machine{schedule: s, id: lastMachineID.Add(1), results: make([]*deviceTensor, len(s.turns))}
	if len(opts) == 0 {
		if m.program = newProgram(m); m.program != nil {
			return m, nil
		}
		// With no logger, watching every node logs nothing, and spares the tape machine several
		// lookups at each instruction to learn whether its node is watched.
		opts = []gorgonia.VMOpt{gorgonia.WithWatchlist()}
	}
	m.tape = gorgonia.NewTapeMachine(g, opts...)
	if err := s.checkOptions(m.tape); err != nil {
		return nil, err
	}
	return m, nil
}

// Run runs the graph from its start. If ctx ends first, Run returns its error soon after, and the
// machine, the runtime and any [KVCache] are as they were before.
//
// A sequence that outgrows the memory left to it takes more from an expert cache of automatic size.
func (m *Machine) Run(ctx context.Context) error {
	if m.closed {
		return errors.Wrap(device.ErrClosed, "the machine is closed")
	}
	for tries := 0; ; tries++ {
		err := m.attempt(ctx)
		m.finished = err == nil
		if sequences := m.schedule.steppers; err == nil || len(sequences) == 0 || !sequences[0].of.runtime().core.MakeRoom(ctx, err, tries) {
			return err
		}
	}
}

func (m *Machine) attempt(ctx context.Context) error {
	if err := cmp.Or(ctx.Err(), m.schedule.checkInputs(), m.schedule.begin()); err != nil {
		return err
	}
	m.Reset()
	m.ctx, m.err = ctx, nil
	m.schedule.attach(m)
	defer m.schedule.attach(nil)
	if m.program == nil {
		return m.end(m.runTape())
	}
	err := m.end(m.program.run())
	if err == nil {
		m.program.publish()
	}
	return err
}

// OnProgress has runs tell f how many of this package's ops they have queued; nil ends that. With
// a long input the count waits for the device at each MoE layer, so it suits a progress bar.
func (m *Machine) OnProgress(f func(done, total int)) { m.progress = f }

func (m *Machine) report(done, total int) {
	if m.progress != nil {
		m.progress(done, total)
	}
}

// end frees what is left of a run, and waits for its work.
func (m *Machine) end(err error) error {
	for _, t := range m.tensors {
		t.free()
	}
	for _, q := range m.queues {
		q.Fail(err)
		if ended := q.End(); !errors.Is(err, ended) { // or else err says more
			err = ended
		}
	}
	clear(m.results)
	clear(m.tensors)
	m.ctx, m.queues, m.tensors = nil, m.queues[:0], m.tensors[:0]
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

// Close releases the machine, and the memory of its plans.
func (m *Machine) Close() error {
	was := m.closed
	m.closed, m.finished = true, false
	switch {
	case was:
		return nil
	case m.program != nil:
		return m.program.rt.core.Forget(m.id)
	}
	tape := m.tape
	m.tape = nil
	return tape.Close()
}

// queue returns the work in progress on rt, which begins when an op first asks.
func (m *Machine) queue(rt *Runtime) (*exec.Queue, error) {
	for _, q := range m.queues {
		if q.rt == rt {
			return q.Queue, nil
		}
	}
	r, err := rt.core.Begin(m.ctx, streams.Hints{Workload: streams.Long, Owner: m.id})
	if err != nil {
		return nil, err
	}
	q := exec.NewQueue(r)
	m.queues = append(m.queues, runtimeQueue{rt, q})
	return q, nil
}
