package ops

import (
	"cmp"
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// runTape has Gorgonia walk a graph with stock ops on the host, and call the machine for each turn.
func (m *Machine) runTape() error {
	m.next = 0
	err := m.tape.RunAll()
	var failure interface {
		Node() *gorgonia.Node
		Err() error
	}
	if errors.As(err, &failure) { // it has no Unwrap
		return cmp.Or(m.err, failure.Err())
	}
	return err
}

// advance evaluates the next node of the schedule, whose op is o or, if that is nil, a stock one. It
// then frees the values that nothing later reads.
func (m *Machine) advance(o *op, evaluate func() (gorgonia.Value, error)) (gorgonia.Value, error) {
	if m.next >= len(m.schedule.turns) || m.schedule.turns[m.next].op != o {
		return nil, errors.New("the tape does not follow the graph that the machine was made for")
	}
	s := &m.schedule.turns[m.next]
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
	for _, q := range m.queues {
		q.Fail(err)
		q.Settle()
		err = q.Err()
	}
	if err != nil {
		m.err = cmp.Or(m.err, errors.Wrap(err, s.node.Op().String()))
		return nil, err
	}
	m.report(m.next, len(m.schedule.turns))
	return result, nil
}

// negating reports whether the next turn is a stock negation.
func (m *Machine) negating() bool {
	return m.next < len(m.schedule.turns) && classify(m.schedule.turns[m.next].node) == negation
}

// newTensor wraps a new reference to v, which lasts until the end of the run at most.
func (m *Machine) newTensor(rt *Runtime, v value, dtype tensor.Dtype) *deviceTensor {
	s := &m.schedule.turns[m.next]
	if s.header == nil || s.header.Dtype() != dtype || !slices.Equal(s.header.Shape(), v.shape) {
		s.header = rt.header(dtype, v.shape)
	}
	t := &deviceTensor{Dense: s.header, value: v.retain(), rt: rt, machine: m}
	m.tensors = append(m.tensors, t)
	return t
}
