package ops

import (
	"cmp"
	"hash/maphash"
	"reflect"
	"slices"
	"strings"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
)

// A schedule is what a Machine knows of its graph beforehand.
type schedule struct {
	turns    []turn                       // our ops and stock arithmetic on the device, as the tape orders them
	order    gorgonia.Nodes               // all, operands first
	devices  map[*gorgonia.Node]*Runtime  // of those that are resident
	owners   map[*gorgonia.Node]Sequences // whose rows a node holds, if there is a choice
	steppers steppers
	inputs   gorgonia.Nodes // what users bind values to
	resident gorgonia.Nodes // whose values are on the device
}

// A turn is a node that the tape hands to the machine.
type turn struct {
	node       *gorgonia.Node
	op         *op           // nil for stock arithmetic
	frees      []int         // the turns whose results this is the last to read
	feedsStock bool          // a stock op reads its result on the host
	header     *tensor.Dense // of its last device value, which the next can share
}

// opClass is what a node's op can do with device values.
type opClass int

const (
	hostOnly   opClass = iota
	ours               // anything
	arithmetic         // stock Add, Sub and HadamardProd, through the Engine
	negation           // stock Neg
	identity           // what Gorgonia puts between a sum and the gradients of its terms
)

func classify(n *gorgonia.Node) opClass {
	switch n.Op().(type) {
	case nil:
		return hostOnly
	case *op:
		return ours
	case gorgonia.Iop:
		return identity
	}
	// Gorgonia's own op types are unexported, and differ only in how they print.
	if reflect.TypeOf(n.Op()).PkgPath() != reflect.TypeFor[gorgonia.Iop]().PkgPath() {
		return hostOnly
	}
	symbol := symbolOf(n)
	if _, ok := stockArithmetic[symbol]; ok {
		return arithmetic
	}
	if symbol == "neg" {
		return negation
	}
	return hostOnly
}

func symbolOf(n *gorgonia.Node) string {
	symbol, _, _ := strings.Cut(n.Op().String(), " ")
	return symbol
}

// stockOp returns what a stock node on the device of rt does.
func stockOp(n *gorgonia.Node, rt *Runtime) *op {
	o := &op{name: n.Op().String(), rt: rt, place: onDevice, shape: sameShapes}
	switch classify(n) {
	case arithmetic:
		o.forward = binaryOp(stockArithmetic[symbolOf(n)])
	case negation:
		o.forward = scale(-1)
	}
	return o
}

var stockArithmetic = map[string]kernel.Arithmetic{"+": kernel.Add, "-": kernel.Sub, "⊙": kernel.Mul}

func children(n *gorgonia.Node) (nodes gorgonia.Nodes) {
	for it := n.Graph().From(n.ID()); it != nil && it.Next(); {
		nodes = append(nodes, it.Node().(*gorgonia.Node))
	}
	return nodes
}

// deviceOf returns the runtime on whose device n's value lives, or nil if it lives on the host.
func deviceOf(n *gorgonia.Node) *Runtime {
	for {
		switch classify(n) {
		case hostOnly:
			return nil
		case ours:
			if o := n.Op().(*op); o.place == onDevice {
				return o.rt
			}
			return nil
		default:
			n = children(n)[0] // NewMachine requires that the others agree
		}
	}
}

func placeOf(n *gorgonia.Node) placement {
	if deviceOf(n) != nil {
		return onDevice
	}
	return onHost
}

// errNoTokens keeps an empty tensor from stock ops, most of which panic where nobody can recover.
var errNoTokens = errors.New("the result has no tokens, which the stock op that reads it cannot take")

// feedsStock reports whether a stock op reads n, for a machine that has no schedule.
func feedsStock(n *gorgonia.Node) bool {
	return slices.ContainsFunc(n.Graph().AllNodes(), func(reader *gorgonia.Node) bool {
		return reader.Type() != nil && classify(reader) != ours && slices.Contains(children(reader), n)
	})
}

func newSchedule(g *gorgonia.ExprGraph) (schedule, error) {
	var s schedule
	order, err := gorgonia.Sort(g)
	if err != nil {
		return s, err
	}
	slices.Reverse(order) // as the compiler does
	if err := checkHashes(order); err != nil {
		return s, err
	}

	s.order, s.devices = order, map[*gorgonia.Node]*Runtime{}
	if s.placeStores(); len(s.steppers) > 1 {
		s.owners = findOwners(order)
	}
	madeBy := map[*gorgonia.Node]int{} // the turn whose result a node holds
	var lastRead []int
	for _, n := range order {
		class, operands := classify(n), children(n)
		rt, err := checkOperands(n, operands, s.devices)
		if err != nil {
			return s, err
		}
		if s.devices[n] = rt; rt != nil {
			s.resident = append(s.resident, n)
		}
		switch {
		case n.Op() == nil:
			s.inputs = append(s.inputs, n)
		case class == identity && rt != nil:
			madeBy[n] = madeBy[operands[0]]
		case class == ours || rt != nil:
			o, _ := n.Op().(*op)
			madeBy[n] = len(s.turns)
			s.turns, lastRead = append(s.turns, turn{node: n, op: o}), append(lastRead, len(s.turns))
		}
		for _, operand := range operands {
			if i, ok := madeBy[operand]; ok && (class == ours || rt != nil) {
				lastRead[i] = len(s.turns) - 1
			} else if ok && n.Type() != nil { // a statement, such as Read, has no type
				s.turns[i].feedsStock = true
			}
		}
	}
	for i, last := range lastRead {
		s.turns[last].frees = append(s.turns[last].frees, i)
	}
	return s, nil
}

// placeStores lays out the KV caches. A node's lineage is a hash of the ops and settings that lead to it.
// How a value enters the graph, and where it crosses to the device, are no part of that.
func (s *schedule) placeStores() {
	type ancestry struct {
		name     string
		settings uint64
	}
	lineages := map[*gorgonia.Node]uint64{}
	for _, n := range s.order {
		o, ok := n.Op().(*op)
		if n.Op() == nil || ok && o.feed != nil {
			continue
		}
		if ok && o.passThrough && len(o.inputs) == 1 {
			lineages[n] = lineages[o.inputs[0]]
			continue
		}
		var h maphash.Hash
		h.SetSeed(lineageSeed)
		for _, operand := range children(n) {
			maphash.WriteComparable(&h, lineages[operand])
		}
		if ok {
			maphash.WriteComparable(&h, ancestry{o.name, o.settings})
		}
		if lineages[n] = h.Sum64(); !ok || o.sequences == nil {
			continue
		}
		if _, packed := o.sequences.(*Packing); !packed {
			s.steppers = s.steppers.add(o, lineages[n])
		}
	}
}

var lineageSeed = maphash.MakeSeed()

func digest[T comparable](v T) uint64 { return maphash.Comparable(lineageSeed, v) }

// findOwners spreads the sequences of ops to what is computed from them, then to what they are computed
// from, and then to what else is computed from that.
func findOwners(order gorgonia.Nodes) map[*gorgonia.Node]Sequences {
	owners := map[*gorgonia.Node]Sequences{}
	forward := func() {
		for _, n := range order {
			if o, ok := n.Op().(*op); ok && o.sequences != nil {
				owners[n] = o.sequences
			}
			for _, operand := range children(n) {
				owners[n] = cmp.Or(owners[n], owners[operand])
			}
		}
	}
	forward()
	for _, n := range slices.Backward(order) {
		for _, operand := range children(n) {
			owners[operand] = cmp.Or(owners[operand], owners[n])
		}
	}
	forward()
	return owners
}

// begin readies the steppers for a list of the graph's work.
func (s *schedule) begin() (err error) {
	for _, stepper := range s.steppers {
		err = cmp.Or(err, stepper.begin())
	}
	return err
}

// checkOperands returns where n's value lives, given where its operands' do.
func checkOperands(n *gorgonia.Node, operands gorgonia.Nodes, devices map[*gorgonia.Node]*Runtime) (*Runtime, error) {
	class := classify(n)
	if class == ours {
		if n.Op().(*op).node != n {
			return nil, errors.Errorf("node %s is a clone, and shares its state with the original: build the graph again instead", n.Name())
		}
		return deviceOf(n), nil
	}
	i := slices.IndexFunc(operands, func(operand *gorgonia.Node) bool { return devices[operand] != nil })
	if i < 0 {
		return nil, nil
	}
	if class == hostOnly || !isFloat(operands[i].Dtype()) {
		return nil, errors.Errorf("node %s cannot take the device value %s: pass it through ops.Download first", n.Name(), operands[i].Name())
	}
	for _, operand := range operands {
		if devices[operand] != devices[operands[i]] {
			return nil, errors.Errorf("node %s mixes the device value %s with %s, which is not on that device: "+
				"use ops.Upload or ops.Download on one of them, or ops.Scale for a scalar", n.Name(), operands[i].Name(), operand.Name())
		}
	}
	return devices[operands[i]], nil
}

// checkHashes finds nodes that the compiler would take for the same.
func checkHashes(nodes gorgonia.Nodes) error {
	seen := make(map[uint32]*gorgonia.Node, len(nodes))
	for _, n := range nodes {
		if other := seen[n.Hashcode()]; other != nil {
			return errors.Errorf("nodes %s and %s have the same hash, so Gorgonia would compute only one: "+
				"give an input that one of them depends on another name", other.Name(), n.Name())
		}
		seen[n.Hashcode()] = n
	}
	return nil
}

// checkInputs finds device values of an earlier run that have been bound to inputs.
func (s *schedule) checkInputs() error {
	for _, n := range s.inputs {
		if _, ok := n.Value().(*deviceTensor); ok {
			return errors.Wrapf(ErrStale, "input %s", n.Name())
		}
	}
	return nil
}

// attach tells the graph's ops which machine runs them.
func (s *schedule) attach(m *Machine) {
	for _, t := range s.turns {
		if t.op != nil {
			t.op.machine = m
		}
	}
}
