package kernel

import "github.com/sluice/sluice/device"

// Grouped is a product in which each group of rows has a matrix of its own. Op is a [MatMul], an [AddProduct],
// a [MatMulBack] or an [Outer], and its Tokens are the rows of all groups. It names the matrix of the first
// group, and each other lies at the same place in its own slot. Rows outside the groups are left alone.
//
// A row's bits do not depend on the other groups.
type Grouped struct {
	Op     Op
	Groups []Group
}

// Split returns the operation of each group.
func (g *Grouped) Split() []Op {
	ops := make([]Op, len(g.Groups))
	for i, group := range g.Groups {
		ops[i] = g.of(group)
	}
	return ops
}

// Shift returns how far a group's matrix lies from the first's, to be added with wrap-around.
func (g *Grouped) Shift(group Group) device.Ptr { return group.Slot - g.Groups[0].Slot }

func (g *Grouped) of(group Group) Op {
	shift := g.Shift(group)
	rows := func(p device.Ptr, width int) device.Ptr { return p.Add(4 * group.First * width) }
	forward := func(op MatMul) MatMul {
		op.X, op.Out, op.Tokens = rows(op.X, op.W.Cols), rows(op.Out, op.W.Rows), group.Count
		if op.W = op.W.shifted(shift); op.Bias != 0 {
			op.Bias += shift
		}
		return op
	}
	switch op := g.Op.(type) {
	case *MatMul:
		return new(forward(*op))
	case *AddProduct:
		return &AddProduct{forward(op.MatMul)}
	case *MatMulBack:
		one := *op
		one.W, one.Grad, one.Out, one.Tokens = op.W.shifted(shift), rows(op.Grad, op.W.Rows), rows(op.Out, op.W.Cols), group.Count
		return &one
	case *Outer:
		one := *op
		one.Out, one.Grad, one.X, one.Tokens = op.Out+shift, rows(op.Grad, op.Rows), rows(op.X, op.Cols), group.Count
		return &one
	}
	return nil
}

func (m Matrix) shifted(by device.Ptr) Matrix {
	if m.Data += by; m.Scales != 0 {
		m.Scales += by
	}
	return m
}

func (*Grouped) op() {}
