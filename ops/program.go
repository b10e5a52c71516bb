package ops

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/ops/internal/exec"
)

// A program runs a graph that needs no tape, because all of it is on one device between its inputs and
// its results. It lists the ops afresh for a prompt. For decoding it lists them once, and replays that.
type program struct {
	m       *Machine
	rt      *Runtime
	sources []*source
	sinks   []*sink
	varying []*op
	listed  bool // some op cannot be planned, so every run is listed afresh

	instructions []instruction
	values       []value // of the instructions, while they are listed
	key          []byte
	list         func(exec.List) // p.listAll, bound once
}

// An instruction computes one value: from a source, or by an op from earlier ones.
type instruction struct {
	source   *source
	op       *op
	operands []int
	sink     *sink // if the value goes to the host
	frees    []int // the values that this is the last to read
}

// A source is a host value that each run reads anew: a Feed's, or an input's.
type source struct {
	node  *gorgonia.Node
	feed  *Feed
	value gorgonia.Value
	ids   []int32
}

// A sink is a result on its way to the host.
type sink struct {
	op     *op
	shape  tensor.Shape
	floats []float32
}

// newProgram returns nil if the graph needs a tape.
func newProgram(m *Machine) *program {
	p := &program{m: m}
	p.list = p.listAll
	index, lastRead := map[*gorgonia.Node]int{}, []int(nil)
	for _, n := range m.schedule.order {
		in, ok := p.translate(n)
		if !ok {
			return nil
		}
		here := len(p.instructions)
		for _, operand := range children(n) {
			if i := index[operand]; in.op != nil {
				if p.instructions[i].sink != nil {
					return nil
				}
				in.operands, lastRead[i] = append(in.operands, i), here
			}
		}
		index[n], p.instructions, lastRead = here, append(p.instructions, in), append(lastRead, here)
	}
	for i, last := range lastRead {
		p.instructions[last].frees = append(p.instructions[last].frees, i)
	}
	if p.values = make([]value, len(p.instructions)); p.rt == nil {
		return nil
	}
	return p
}

func (p *program) translate(n *gorgonia.Node) (in instruction, ok bool) {
	o, _ := n.Op().(*op)
	switch rt := p.m.schedule.devices[n]; {
	case n.Op() == nil || o != nil && o.feed != nil:
		in.source = &source{node: n}
		if o != nil {
			in.source.feed = o.feed
		}
		p.sources = append(p.sources, in.source)
		return in, isFloat(n.Dtype()) || isInt(n.Dtype())
	case o == nil && rt != nil:
		o = stockOp(n, rt)
	}
	if o == nil || o.eval != nil || cmp.Or(p.rt, o.rt) != o.rt {
		return in, false
	}
	if in.op, p.rt = o, o.rt; o.place == onHost {
		in.sink = &sink{op: o}
		p.sinks = append(p.sinks, in.sink)
	}
	p.listed = p.listed || !o.plannable()
	if o.varies != nil {
		p.varying = append(p.varying, o)
	}
	return in, true
}

// run queues the graph's work in the machine's run. It calls the user's sources, so a panic is an error.
func (p *program) run() (err error) {
	defer func() {
		if v := recover(); v != nil {
			err = errors.Errorf("panic: %v", v)
		}
	}()
	for _, s := range p.sources {
		if err := s.load(); err != nil {
			return err
		}
	}
	q, err := p.m.queue(p.rt)
	if err != nil {
		return err
	}
	if p.listed || !p.decodes() {
		p.listAll(q)
	} else if exec.Replay(q.Run, p.planKey(), p.list); q.Err() == nil {
		p.m.report(len(p.instructions), len(p.instructions))
	}
	return cmp.Or(p.m.err, q.Err())
}

// decodes reports whether all rows are being decoded, and the run is therefore likely to recur.
func (p *program) decodes() bool {
	lone := !slices.ContainsFunc(p.sources, func(s *source) bool { return s.tokens() != 1 })
	for _, s := range p.m.schedule.steppers {
		if b, ok := s.of.(*Batch); ok && b.rows.Prompt() > 0 || !ok && !lone {
			return false
		}
	}
	return lone || len(p.m.schedule.steppers) > 0
}

// planKey returns all that listAll depends on.
func (p *program) planKey() []byte {
	p.key = p.key[:0]
	add := func(n int) { p.key = binary.AppendVarint(p.key, int64(n)) }
	for _, s := range p.sources {
		add(len(s.value.Shape()))
		for _, n := range s.value.Shape() {
			add(n)
		}
	}
	for _, o := range p.varying {
		add(o.varies())
	}
	for _, s := range p.m.schedule.steppers {
		add(len(s.Spans))
		add(s.Length())
	}
	return p.key
}

func (p *program) listAll(l exec.List) {
	defer func() {
		for i := range p.values {
			p.free(i)
		}
	}()
	l.Fail(p.m.schedule.begin())
	_, queued := l.(*exec.Queue)
	for i, in := range p.instructions {
		if l.Err() != nil {
			return
		}
		if in.source != nil {
			p.values[i] = in.source.list(l, len(in.frees) == 0)
		} else {
			p.values[i] = p.apply(l, in)
		}
		for _, j := range in.frees {
			p.free(j)
		}
		if l.Settle(); l.Err() != nil && in.op != nil {
			p.m.err = errors.Wrap(l.Err(), in.op.name)
		} else if queued {
			p.m.report(i+1, len(p.instructions))
		}
	}
}

func (p *program) free(i int) {
	p.values[i].release()
	p.values[i] = value{}
}

func (p *program) apply(l exec.List, in instruction) value {
	o := in.op
	defer o.releaseOperands()
	for _, i := range in.operands {
		o.operands = append(o.operands, p.values[i].retain())
	}
	out := o.list(l, o.operands)
	if s, shape := in.sink, out.shape; s != nil {
		l.Output(out.buf, 4*elements(shape), func() []byte {
			s.shape, s.floats = shape, o.room(elements(shape))
			return exec.Bytes(s.floats)
		})
	}
	return out
}

// publish gives the nodes their values, once a run has succeeded.
func (p *program) publish() {
	for _, s := range p.sinks {
		shape := s.shape
		if built := s.op.node.Shape(); len(built) != len(shape) && !built.Eq(shape) {
			shape = built // Let has taken a row for a vector, or the reverse, and a node cannot change its rank
		}
		bind(s.op.node, s.op.hostValue(s.floats, shape))
	}
	for _, s := range p.sources {
		bind(s.node, s.value)
	}
	if resident := p.m.schedule.resident; len(resident) > 0 && resident[0].Value() == nil {
		for _, n := range resident {
			bind(n, &deviceTensor{Dense: p.rt.header(n.Dtype(), n.Shape()), value: value{shape: n.Shape()}, rt: p.rt})
		}
	}
}

// bind makes v the value of n, whose dtype it has. Gorgonia lets it only while their shapes agree too.
func bind(n *gorgonia.Node, v gorgonia.Value) {
	if n.Value() == v {
		return
	}
	if built := n.Shape(); !built.Eq(v.Shape()) {
		gorgonia.WithShape(v.Shape()...)(n)
		defer gorgonia.WithShape(built...)(n)
	}
	_ = gorgonia.UnsafeLet(n, v)
}

func (s *source) load() (err error) {
	if s.feed != nil {
		s.value, err = s.feed.value, errors.Wrap(s.feed.check(), "Feed")
	} else if s.value = s.node.Value(); s.value == nil {
		err = errors.Errorf("input %s has no value", s.node.Name())
	}
	if err == nil && isInt(s.value.Dtype()) {
		s.ids, err = hostInts(s.ids[:0], s.value)
	}
	return err
}

func (s *source) tokens() int {
	if shape := s.value.Shape(); isFloat(s.value.Dtype()) && len(shape) > 0 {
		return elements(shape[:len(shape)-1])
	}
	return elements(s.value.Shape())
}

func (s *source) list(l exec.List, read bool) value {
	v := value{shape: s.value.Shape().Clone(), ids: &s.ids}
	if read && isFloat(s.value.Dtype()) {
		v.buf = l.Input(4*elements(v.shape), func(r *exec.Run, _ device.Ptr) []byte {
			floats, err := hostFloats(s.value)
			r.Fail(err)
			return exec.Bytes(floats)
		})
	}
	return v
}
