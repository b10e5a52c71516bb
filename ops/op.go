package ops

import (
	"cmp"
	"context"
	"encoding/binary"
	"hash"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/chewxy/hm"
	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/ops/internal/exec"
	"github.com/sluice/sluice/ops/internal/kv"
)

// An op is any of this package's operations: the exported functions fill in what is particular to
// each, and this type makes a well-behaved gorgonia.Op of it.
type op struct {
	name  string
	rt    *Runtime     // if nil, that of the inputs, which must be on the device
	dtype tensor.Dtype // of the result; if zero, the first input's
	place placement

	// shape checks the inputs' shapes and returns the result's, when building and at each run.
	shape func(in []tensor.Shape) (tensor.Shape, error)
	// forward lists the work for out, which is not empty. If it is nil, the result is the first input.
	forward func(l exec.List, in []value, out value)
	// compute replaces forward in an op that needs the host, and so cannot be planned.
	compute func(q *exec.Queue, in []value, out value)
	// observe, if not nil, comes before forward, even if the result is empty.
	observe func(l exec.List, in []value)
	// backward computes a gradient for each float input. If it is nil there is no gradient, unless
	// passThrough says that it is the result's own.
	backward    func(q *exec.Queue, in []value, grad value, out []value)
	passThrough bool
	linear      bool   // backward reads only the shapes of its inputs
	learns      bool   // backward also adds to the gradients of trainable sources
	lacking     string // without backward, any op within this one that is to blame
	// eval replaces forward in an op that deals in Gorgonia's values itself.
	eval func(inputs []gorgonia.Value) (gorgonia.Value, error)

	// varies, if not nil, returns what else than its inputs' shapes the op's work depends on.
	varies func() int
	// selects says that the result is some of the first input's rows, and so is that input if it has all.
	selects bool
	// settings is a digest of its weights and constants, which tells it from its like in another model.
	settings uint64

	feed      *Feed     // whose node this is
	sequences Sequences // that the rows belong to
	store     kv.Store  // what it keeps for each of them
	second    kv.Store  // and any pages with another window

	// inPlace says that each run overwrites the host result of the last, which these hold.
	inPlace bool
	floats  []float32
	last    gorgonia.Value

	id      uint32
	inputs  gorgonia.Nodes
	node    *gorgonia.Node
	result  hm.Type
	machine *Machine // while one runs the op's graph

	// A model runs hundreds of ops for each token, so these are kept from one run to the next.
	operands []value
	shapes   []tensor.Shape
	bare     sync.Mutex // guards them on a stock machine, since the clones of a graph share its ops
}

// placement says where an op's result lives.
type placement int

const (
	withInputs placement = iota // on the device if any input is; apply settles which
	onDevice
	onHost
)

var lastID atomic.Uint32

// apply adds o to the graph of its inputs.
func apply(o *op, inputs ...*gorgonia.Node) (*gorgonia.Node, error) {
	shape, err := o.bind(inputs)
	if err != nil {
		return nil, errors.Wrap(err, o.name)
	}
	// Gorgonia merges nodes whose 32-bit hashes collide, so choose an id that avoids that.
	for taken := true; taken; {
		o.id = lastID.Add(1)
		probe := new(gorgonia.Node)
		for _, opt := range []gorgonia.NodeConsOpt{
			gorgonia.WithShape(shape...), gorgonia.WithType(o.result), gorgonia.WithOp(o), gorgonia.WithChildren(inputs),
		} {
			opt(probe)
		}
		taken = slices.ContainsFunc(inputs[0].Graph().AllNodes(), func(n *gorgonia.Node) bool { return n.Hashcode() == probe.Hashcode() })
	}
	o.node, err = gorgonia.ApplyOp(o, inputs...)
	return o.node, errors.Wrap(err, o.name)
}

// bind checks o's inputs, and derives from them what o left open.
func (o *op) bind(inputs gorgonia.Nodes) (tensor.Shape, error) {
	if slices.Contains(inputs, nil) {
		return nil, errors.New("an input node is nil")
	}
	if inputs[0].Graph() == nil {
		return nil, errors.New("the first input is in no graph: add a constant to one with AddNode")
	}
	shapes := make([]tensor.Shape, len(inputs))
	for i, n := range inputs {
		if n.Type() == nil || !isFloat(n.Dtype()) && !isInt(n.Dtype()) {
			return nil, errors.Errorf("%s holds neither floats nor integers", n.Name())
		}
		shapes[i] = n.Shape()
		rt := deviceOf(n)
		if rt == nil {
			continue
		}
		if o.rt = cmp.Or(o.rt, rt); o.rt != rt {
			return nil, errors.Errorf("%s is on the device of another runtime", n.Name())
		}
		o.place = cmp.Or(o.place, onDevice)
	}
	if o.rt == nil && o.eval == nil {
		return nil, errors.Errorf("%s is a host value, but this op needs one on the device: see ops.Upload", inputs[0].Name())
	}
	shape, err := o.shape(shapes)
	if err != nil {
		return nil, err
	}
	o.inputs, o.place, o.dtype = slices.Clone(inputs), cmp.Or(o.place, onHost), cmp.Or(o.dtype, inputs[0].Dtype())
	if o.result = o.dtype; len(shape) > 0 {
		o.result = gorgonia.TensorType{Dims: len(shape), Of: o.dtype}
	}
	return shape, nil
}

// Do runs the op. Gorgonia calls it on a goroutine where a panic would end the process.
func (o *op) Do(inputs ...gorgonia.Value) (result gorgonia.Value, err error) {
	defer o.recover(&err)
	if o.machine != nil {
		return o.machine.advance(o, func() (gorgonia.Value, error) { return o.evaluate(inputs) })
	}
	if o.place == onDevice {
		return nil, errors.New("device values need ops.NewMachine, not a bare TapeMachine or LispMachine")
	}
	if result, err = o.evaluate(inputs); err == nil && elements(result.Shape()) == 0 && feedsStock(o.node) {
		return nil, errNoTokens
	}
	return result, err
}

// recover, when deferred, turns a panic into an error, and names the op in any error.
func (o *op) recover(err *error) {
	if p := recover(); p != nil {
		*err = errors.Errorf("panic: %v", p)
	}
	*err = errors.Wrap(*err, o.name)
}

func (o *op) evaluate(inputs []gorgonia.Value) (result gorgonia.Value, err error) {
	if o.eval != nil {
		return o.eval(inputs)
	}
	err = o.inRun(inputs, func(q *exec.Queue, in []value) {
		out := o.list(q, in)
		defer out.release()
		switch {
		case q.Err() != nil:
		case o.place == onDevice:
			result = o.machine.newTensor(o.rt, out, o.dtype)
		default:
			floats := o.room(elements(out.shape))
			q.Download(exec.Bytes(floats), q.Ptr(out.buf))
			result = o.hostValue(floats, out.shape)
		}
	})
	return result, err
}

// list returns a reference to the op's result. An op with compute takes only a queue.
func (o *op) list(l exec.List, in []value) value {
	shape, err := o.shapeOf(in)
	if batch, ok := o.sequences.(*Batch); ok && err == nil {
		err = checkRows(batch.rows.Len(), in[0])
	} else if packing, ok := o.sequences.(*Packing); ok && err == nil {
		err = packing.check(in[0])
	}
	if l.Fail(err); l.Err() == nil && o.observe != nil {
		o.observe(l, in)
	}
	if l.Err() != nil {
		return value{}
	}
	alias := o.forward == nil && o.compute == nil || o.selects && slices.Equal(shape, in[0].shape)
	var out value
	if alias {
		out = in[0].retain()
	} else {
		out = newValue(l, shape)
	}
	out.selected = in[0].selected || o.selects && o.sequences != nil
	switch {
	case alias || out.buf == nil:
	case o.compute != nil:
		o.compute(l.(*exec.Queue), in, out)
	default:
		o.forward(l, in, out)
	}
	return out
}

// needHost keeps an op with forward out of plans.
func (o *op) needHost() {
	o.compute = func(q *exec.Queue, in []value, out value) { o.forward(q, in, out) }
}

// plannable reports whether a plan can hold the op's work.
func (o *op) plannable() bool {
	_, packed := o.sequences.(*Packing)
	return o.compute == nil && !packed
}

// rowsOf returns the kinds of v's rows.
func (o *op) rowsOf(v value) exec.Rows {
	if o.machine == nil {
		return steppers(nil).rowsOf(v, nil)
	}
	s := &o.machine.schedule
	return s.steppers.rowsOf(v, s.owners[o.node])
}

// inRun calls f with inputs on the device, in the machine's run or else in one of its own.
func (o *op) inRun(inputs []gorgonia.Value, f func(q *exec.Queue, in []value)) error {
	call := func(q *exec.Queue) {
		defer o.releaseOperands()
		for _, v := range inputs {
			o.operands = append(o.operands, importValue(q, v))
		}
		if q.Err() == nil {
			f(q, o.operands)
		}
	}
	if o.machine == nil {
		o.bare.Lock()
		defer o.bare.Unlock()
		return o.rt.core.Do(context.Background(), call)
	}
	q, err := o.machine.queue(o.rt)
	if err != nil {
		return err
	}
	call(q)
	return q.Err()
}

func (o *op) releaseOperands() {
	for _, v := range o.operands {
		v.release()
	}
	clear(o.operands)
	o.operands = o.operands[:0]
}

func (o *op) shapeOf(in []value) (tensor.Shape, error) {
	o.shapes = o.shapes[:0]
	for _, v := range in {
		o.shapes = append(o.shapes, v.shape)
	}
	return o.shape(o.shapes)
}

// room returns memory for a host result of n values.
func (o *op) room(n int) []float32 {
	if !o.inPlace {
		return make([]float32, n)
	}
	if cap(o.floats) < n {
		o.floats, o.last = make([]float32, n), nil
	}
	return o.floats[:n:n]
}

// hostValue returns what has been put in the op's room as Gorgonia's value.
func (o *op) hostValue(floats []float32, shape tensor.Shape) gorgonia.Value {
	if !o.inPlace || o.dtype != tensor.Float32 {
		return newHost(floats, shape, o.dtype)
	}
	if o.last == nil || !slices.Equal(o.last.Shape(), shape) {
		o.last = newHost(floats, shape, o.dtype)
	}
	return o.last
}

func (o *op) Arity() int { return len(o.inputs) }

// Type builds a new value at each call, since Gorgonia recycles it.
func (o *op) Type() hm.Type {
	types := make([]hm.Type, 0, len(o.inputs)+1)
	for _, n := range o.inputs {
		types = append(types, n.Type())
	}
	return hm.NewFnType(append(types, o.result)...)
}

func (o *op) InferShape(inputs ...gorgonia.DimSizer) (tensor.Shape, error) {
	shapes, err := gorgonia.DimSizersToShapes(inputs)
	if err != nil {
		return nil, err
	}
	return o.shape(shapes)
}

func (o *op) ReturnsPtr() bool      { return false }
func (o *op) CallsExtern() bool     { return false }
func (o *op) OverwritesInput() int  { return -1 }
func (o *op) Hashcode() uint32      { return o.id }
func (o *op) WriteHash(h hash.Hash) { h.Write(binary.LittleEndian.AppendUint32([]byte(o.name), o.id)) }
func (o *op) String() string        { return o.name }
