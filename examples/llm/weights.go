package llm

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// weights holds a model's dense weights by name. The survey asks for each, which checks it and
// notes how to load it; after load, asking is a lookup that changes nothing.
type weights struct {
	ckpt    *checkpoint.Checkpoint
	byName  map[string]*weight
	queue   []*weight
	scalars map[string]float32
	wanted  map[string]bool // the checkpoint's tensors that the model reads
	bytes   int
	err     error
}

type weight struct {
	name    string
	bytes   int
	load    func(*ops.Runtime) (*ops.Weight, error)
	adapter moe.Adapter // optional
	*ops.Weight
}

func newWeights(ckpt *checkpoint.Checkpoint) *weights {
	return &weights{ckpt: ckpt, byName: map[string]*weight{}, scalars: map[string]float32{}, wanted: map[string]bool{}}
}

// get returns the named weight, which is nil until it is loaded. The first time, it calls describe.
func (ws *weights) get(name string, describe func(*weight) error) *ops.Weight {
	w := ws.byName[name]
	if w == nil {
		w = &weight{name: name}
		if ws.err == nil {
			ws.err = describe(w)
		}
		ws.byName[name], ws.queue, ws.bytes = w, append(ws.queue, w), ws.bytes+w.bytes
	}
	return w.Weight
}

// vector returns a tensor as floats. They are few, so the survey reads them.
func (ws *weights) vector(name string, shape ...int) *ops.Weight {
	return ws.scaledVector(name, 1, shape...)
}

func (ws *weights) scaledVector(name string, factor float32, shape ...int) *ops.Weight {
	return ws.get(name, func(w *weight) error {
		ws.wanted[name] = true
		values, err := ws.ckpt.Vector(name, shape...)
		for i := range values {
			values[i] *= factor
		}
		w.setValues(values)
		return err
	})
}

// vectorPart returns one of so many equal parts of a tensor.
func (ws *weights) vectorPart(name string, part, parts int, shape ...int) *ops.Weight {
	return ws.get(name+"#"+strconv.Itoa(part), func(w *weight) error {
		ws.wanted[name] = true
		values, err := ws.ckpt.Vector(name, shape...)
		size := len(values) / parts
		w.setValues(values[part*size:][:size])
		return err
	})
}

// scalar returns a tensor of one value, which stays on the host.
func (ws *weights) scalar(name string) float32 {
	if !ws.wanted[name] && ws.err == nil {
		var values []float32
		if values, ws.err = ws.ckpt.Vector(name, 1); ws.err == nil {
			ws.wanted[name], ws.scalars[name] = true, values[0]
		}
	}
	return ws.scalars[name]
}

// ignore allows a tensor that the model can do without.
func (ws *weights) ignore(name string) {
	if !ws.wanted[name] {
		ws.wanted[name] = true
	}
}

// constant returns a vector that is not in the checkpoint.
func (ws *weights) constant(name string, values []float32) *ops.Weight {
	return ws.get(name, func(w *weight) error {
		w.setValues(values)
		return nil
	})
}

func (w *weight) setValues(values []float32) {
	w.bytes, w.load = 4*len(values), func(rt *ops.Runtime) (*ops.Weight, error) { return rt.NewVector(values) }
}

// matrix returns some rows of module.weight, with those of module.bias if there is one.
func (ws *weights) matrix(module string, rows rowSet, cols int) *ops.Weight {
	return ws.get(module+rows.label, func(w *weight) error {
		ws.wanted[module+".weight"], ws.wanted[module+".bias"] = true, true
		m, err := ws.ckpt.Matrix(module+".weight", rows.stored, cols)
		var bias []float32
		if err == nil && ws.ckpt.Has(module+".bias") {
			bias, err = ws.ckpt.Vector(module+".bias", rows.stored)
		}
		if err != nil {
			return err
		}
		m, bias = rows.ofMatrix(m), rows.ofBias(bias)
		w.bytes, w.load = m.Size()+4*len(bias), func(rt *ops.Runtime) (*ops.Weight, error) { return rt.NewWeight(m, bias) }
		return nil
	})
}

// transposedHeads is matrix without a bias, and with the rows of each head transposed.
func (ws *weights) transposedHeads(module string, rows rowSet, cols, heads int) *ops.Weight {
	return ws.get(module+rows.label, func(w *weight) error {
		ws.wanted[module+".weight"] = true
		m, err := ws.ckpt.Matrix(module+".weight", rows.stored, cols)
		if err != nil {
			return err
		}
		if m, err = rows.ofMatrix(m).TransposeEach(heads); err != nil {
			return err
		}
		w.bytes, w.load = m.Size(), func(rt *ops.Runtime) (*ops.Weight, error) { return rt.NewWeight(m, nil) }
		return nil
	})
}

// checkAllWanted refuses a tensor that the family does not read: it belongs to some other model.
func (ws *weights) checkAllWanted() error {
	for _, name := range ws.ckpt.Weights() {
		if !ws.wanted[name] {
			return errors.Errorf("tensor %q has no place in a %s model", ws.ckpt.Spelling(name), ws.ckpt.Config().Family)
		}
	}
	return nil
}

// load loads every weight, several at a time and the largest first, so that all finish together.
func (ws *weights) load(ctx context.Context, rt *ops.Runtime) error {
	const maxLoaders = 8
	slices.SortStableFunc(ws.queue, func(a, b *weight) int { return cmp.Compare(b.bytes, a.bytes) })
	var next atomic.Int64
	var loaders sync.WaitGroup
	errs := make([]error, min(runtime.GOMAXPROCS(0), maxLoaders))
	for loader := range errs {
		loaders.Go(func() {
			for i := int(next.Add(1)) - 1; i < len(ws.queue); i = int(next.Add(1)) - 1 {
				w := ws.queue[i]
				err := ctx.Err()
				if err == nil {
					w.Weight, err = w.load(rt)
				}
				if err == nil && w.adapter.Source != nil {
					w.Weight, err = w.Adapt(w.adapter)
				}
				if err != nil {
					errs[loader] = errors.Wrapf(err, "loading %s", w.name)
					next.Store(int64(len(ws.queue)))
				}
			}
		})
	}
	loaders.Wait()
	return cmp.Or(errs...)
}
