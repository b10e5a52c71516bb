package train

import (
	"slices"
	"sync/atomic"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/moe"
)

// experts is a layer's routed experts, as a source that learns.
type experts struct {
	*stack
	gate     *gate
	steps    array // how many each expert has taken
	versions []atomic.Uint64

	ran, learned atomic.Bool           // there has ever been a run, and a gradient
	spoilt       atomic.Pointer[error] // why the gradients are incomplete
}

var _ moe.TrainableSource = (*experts)(nil)

// placeExperts gives a stack all that it needs to learn. The name is that of its counts of steps.
func placeExperts(s *stack, name string, r rule, g *gate) *experts {
	w, e := s.work, &experts{stack: s, gate: g}
	for _, p := range e.present() {
		for _, moment := range r.moments() {
			p.moments = append(p.moments, w.place(stateName(moment, p.weights.Name), safetensors.F32, p.weights.Shape...))
		}
		p.gradient = w.place("", safetensors.F32, p.weights.Shape...)
	}
	e.steps = w.place(stateName(stepCount, name), safetensors.I64, s.experts)
	return e
}

// start allocates what placing left out, when the sizes were yet to be checked.
func (e *experts) start() {
	e.versions = make([]atomic.Uint64, e.experts)
	for _, p := range e.present() {
		p.gradients, p.bounds = make([]gradient, e.experts), slices.Repeat([]bounds{unmeasured}, e.experts)
	}
}

func (e *experts) present() []*part {
	return slices.DeleteFunc(slices.Clone(e.parts[:]), func(p *part) bool { return p == nil })
}

// Version implements [moe.VersionedSource].
func (e *experts) Version(expert int) uint64 { return e.versions[expert].Load() }

// BeginRun implements [moe.TrainableSource].
func (e *experts) BeginRun(nested bool) error {
	e.ran.Store(true)
	return e.gate.enter(nested)
}

// EndRun implements [moe.TrainableSource].
func (e *experts) EndRun(err error) {
	e.spoil(err)
	e.gate.leave()
}

func (e *experts) spoil(err error) {
	if err != nil {
		e.spoilt.CompareAndSwap(nil, &err)
	}
}

// AddGradient implements [moe.TrainableSource].
func (e *experts) AddGradient(expert int, which moe.Part, start int, grad []float32) error {
	return e.add(expert, which, func(p *part) error {
		if start < 0 || start > p.size()-len(grad) {
			return errors.Errorf("%d values at %d are outside a gradient of %d", len(grad), start, p.size())
		}
		return p.addValues(expert, start, grad)
	})
}

// AddProduct implements [moe.TrainableSource].
func (e *experts) AddProduct(expert int, which moe.Part, grad, x []float32) error {
	return e.add(expert, which, func(p *part) error {
		if tokens := len(x) / p.cols; tokens == 0 || len(x) != tokens*p.cols || len(grad) != tokens*p.rows {
			return errors.Errorf("%d and %d values are not the factors of a %d×%d matrix", len(grad), len(x), p.rows, p.cols)
		}
		return p.addFactors(expert, grad, x)
	})
}

func (e *experts) add(expert int, which moe.Part, to func(*part) error) (err error) {
	if err := e.gate.enter(true); err != nil {
		return err
	}
	defer func() { e.EndRun(err) }()
	p, err := e.find(expert, which)
	if err != nil {
		return err
	}
	e.learned.Store(true)
	return guard(func() error { return to(p) })
}

// ready reports why the experts' gradients must not be applied, if they must not.
func (e *experts) ready() error {
	if cause := e.spoilt.Load(); cause != nil {
		return errors.Wrap(*cause, "its gradients are incomplete, so call Discard and repeat the batch: a backward pass failed")
	}
	if e.ran.Load() && !e.learned.Load() {
		return errors.New("it has run, but never backwards: use ops.Grad, or pass gorgonia.Grad its input, or a node that its input depends on")
	}
	return nil
}

// busy yields the experts that have gradients, each with its count of steps. It runs under [guard].
func (e *experts) busy(yield func(expert int, steps *int64) bool) {
	parts, steps := e.present(), cast[int64](e.work.bytes(e.steps))
	for expert := range e.experts {
		if slices.ContainsFunc(parts, func(p *part) bool { return !p.gradients[expert].empty() }) && !yield(expert, &steps[expert]) {
			return
		}
	}
}

// appendDue appends every part of the busy experts.
func (e *experts) appendDue(due []parameter, r rule) []parameter {
	parts := e.present()
	for expert, steps := range e.busy {
		for _, p := range parts {
			due = append(due, p.due(expert, r, *steps+1))
		}
	}
	return due
}

// stepped counts the step that the busy experts have taken. Their versions change only now, so that
// a prefetch that read one meanwhile cannot take it for the new one.
func (e *experts) stepped() {
	for expert, steps := range e.busy {
		*steps++
		e.versions[expert].Add(1)
	}
}

func (e *experts) discard() {
	e.spoilt.Store(nil)
	for _, p := range e.present() {
		for i := range p.gradients {
			p.gradients[i].clear()
		}
	}
}
