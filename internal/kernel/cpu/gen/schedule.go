package main

import (
	"math"
	"slices"
	"strings"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// A processor looks only so far ahead, and an instruction that waits for its operands holds up the
// retirement of all that follow. In a long loop body that costs speed. So such bodies are written in
// their natural order, and then put in one where operands are ready in time.

const scheduleMark = "Scheduled."

// The model of the processor, in cycles. It has only to be roughly right, and was tuned on Zen 3.
const (
	perCycle = 5 // instructions that it takes in
	slack    = 6 // that an instruction may wait without harm

	vectors, scalars = 15, 13 // registers for a body, which leaves avo's allocator one of each to spare
)

// scheduled emits body for schedule to reorder. It must not branch, use flags, or both load and
// store one place.
func scheduled(body func()) {
	build.Comment(scheduleMark)
	body()
	build.Comment(scheduleMark)
}

// schedule is the pass that reorders what scheduled has marked.
func schedule(f *ir.Function) error {
	var nodes []ir.Node
	var body []*ir.Instruction
	inside := false
	for _, n := range f.Nodes {
		switch c, ok := n.(*ir.Comment); {
		case ok && c.Lines[0] == scheduleMark:
			nodes = append(nodes, newScheduler(body).order()...)
			body, inside = nil, !inside
		case inside:
			body = append(body, n.(*ir.Instruction))
		default:
			nodes = append(nodes, n)
		}
	}
	f.Nodes = nodes
	return nil
}

// A step is an instruction with the registers that it reads and writes, by their numbers in a scheduler.
type step struct {
	*ir.Instruction
	reads, writes []int
	after         []*step // those that must come before it
	placed        bool
}

// A register is what a scheduler knows of one.
type register struct {
	vector  bool
	outside bool    // it lives throughout, since code outside the body uses it
	ready   float64 // the cycle in which its value is known
}

type scheduler struct {
	left      []*step // in their natural order
	registers []register
	clock     float64
}

func newScheduler(body []*ir.Instruction) *scheduler {
	s, numbers := &scheduler{}, map[reg.ID]int{}
	number := func(registers []reg.Register, read bool) (all []int) {
		for _, r := range registers {
			if r.Kind() == reg.KindPseudo {
				continue
			}
			if _, ok := numbers[r.ID()]; !ok {
				numbers[r.ID()] = len(s.registers)
				s.registers = append(s.registers, register{vector: r.Kind() == reg.KindVector, outside: read})
			}
			all = append(all, numbers[r.ID()])
		}
		return all
	}
	for _, i := range body {
		next := &step{Instruction: i, reads: number(i.InputRegisters(), true), writes: number(i.OutputRegisters(), false)}
		for _, p := range s.left {
			if overlap(p.writes, next.reads) || overlap(p.reads, next.writes) || overlap(p.writes, next.writes) {
				next.after = append(next.after, p)
			}
		}
		s.left = append(s.left, next)
	}
	return s
}

func overlap(a, b []int) bool {
	return slices.ContainsFunc(a, func(r int) bool { return slices.Contains(b, r) })
}

// order takes again and again the first step that need not wait, or else the one that waits least.
func (s *scheduler) order() (nodes []ir.Node) {
	for len(s.left) > 0 {
		best, least := 0, math.Inf(1)
		for i, c := range s.left {
			if slices.ContainsFunc(c.after, func(p *step) bool { return !p.placed }) {
				continue
			}
			if wait := max(s.start(c)-s.clock-slack, 0); wait < least && (i == 0 || s.fits(i)) {
				best, least = i, wait
			}
		}
		c := s.left[best]
		done := s.start(c) + latency(c.Opcode)
		for _, r := range c.writes {
			s.registers[r].ready = done
		}
		c.placed, s.clock = true, s.clock+1.0/perCycle
		s.left, nodes = slices.Delete(s.left, best, best+1), append(nodes, c.Instruction)
	}
	return nodes
}

// start returns the cycle in which a step would have its operands, if it came next.
func (s *scheduler) start(c *step) float64 {
	start, address := s.clock, s.clock
	for _, r := range c.reads {
		if start = max(start, s.registers[r].ready); !s.registers[r].vector {
			address = max(address, s.registers[r].ready)
		}
	}
	if !slices.ContainsFunc(c.Inputs, operand.IsMem) {
		return start
	}
	if c.Opcode[0] == 'V' {
		return max(start, address+7)
	}
	return max(start, address+4)
}

func latency(opcode string) float64 {
	for _, slow := range []string{"VPMADD", "VPMUL", "VCVT", "VMULPS", "VADDPS", "VFM", "VFNM", "VPERMQ", "VPMOV", "IMUL"} {
		if strings.HasPrefix(opcode, slow) {
			return 3.5
		}
	}
	return 1
}

// fits reports whether there are registers enough if step i comes next, and the rest in their order.
func (s *scheduler) fits(i int) bool {
	live, free := make([]bool, len(s.registers)), map[bool]int{true: vectors, false: scalars}
	set := func(r int, to bool) {
		if live[r] != to && (to || !s.registers[r].outside) {
			live[r] = to
			if to {
				free[s.registers[r].vector]--
			} else {
				free[s.registers[r].vector]++
			}
		}
	}
	for r := range s.registers {
		set(r, s.registers[r].outside)
	}
	order := slices.Concat(s.left[i:i+1], s.left[:i], s.left[i+1:])
	for j, c := range slices.Backward(order) {
		if j <= i && (free[true] < 0 || free[false] < 0) {
			return false
		}
		for _, r := range c.writes {
			set(r, false)
		}
		for _, r := range c.reads {
			set(r, true)
		}
	}
	return true
}
