package lora

import (
	"strconv"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
)

// Under transformers 4, each matrix of each expert was a module with an adapter of its own. Those of
// one target become a single adapter. Where gate and up are fused, its rank is the sum of theirs, and its B
// has theirs on the diagonal.

// A piece is the adapter of one expert's matrix, which is a target or one half of it.
type piece struct {
	*pair
	expert, half, halves int
}

// takeExpertsApart moves such modules out of pairs, to the names of their targets.
func takeExpertsApart(pairs map[string]*pair) map[string][]piece {
	apart := map[string][]piece{}
	for name, p := range pairs {
		parts := oneExpert.FindStringSubmatch(name)
		if parts == nil {
			continue
		}
		expert, _ := strconv.Atoi(parts[2]) // it has few digits
		target, half, halves := parts[1]+"."+fusedName, 0, 2
		switch parts[3] {
		case "up_proj", "w3":
			half = 1
		case "down_proj", "w2":
			target, halves = parts[1]+".down_proj", 1
		}
		apart[target] = append(apart[target], piece{p, expert, half, halves})
		delete(pairs, name)
	}
	return apart
}

// readApart gives an expert that has no adapter, or one of a lower rank, zeros for what it lacks.
func (r reader) readApart(t Target, pieces []piece) error {
	halves, rank, first := pieces[0].halves, 0, pieces[0]
	for _, p := range pieces {
		if p.expert >= t.Experts {
			return errors.Errorf("it is for another model: this one has %d experts, and no %s", t.Experts, p.name)
		}
		if len(p.a.Shape) > 0 {
			rank = max(rank, p.a.Shape[0])
		}
		if p.name < first.name {
			first = p
		}
	}
	if rank*halves > moe.MaxRank {
		return errors.Errorf("the rank of %s comes to %d, and the limit is %d", t.Name, rank*halves, moe.MaxRank)
	}
	_, scale := r.config.settings(first.name)
	whole := t.adapter(rank*halves, scale)
	if scale == 0 {
		whole.Scale = 1
	}
	as, bs := make([]float32, t.Experts*whole.Values(moe.AdapterA)), make([]float32, t.Experts*whole.Values(moe.AdapterB))
	rows := t.Outputs / halves
	for _, p := range pieces {
		own, a, b, err := r.factors(p.pair, Target{Inputs: t.Inputs, Outputs: rows, Experts: 1})
		if err != nil {
			return err
		}
		copy(as[(p.expert*whole.Rank+p.half*rank)*t.Inputs:], a)
		corner := bs[(p.expert*t.Outputs+p.half*rows)*whole.Rank+p.half*rank:]
		for i, v := range b {
			corner[i/own.Rank*whole.Rank+i%own.Rank] = v * float32(own.Scale/whole.Scale)
		}
	}
	return r.keep(t, whole, as, bs)
}
