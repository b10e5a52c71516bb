package memory

import (
	"cmp"
	"slices"
)

const (
	// Below this many slots of the largest size, all slots have that size: a class with a slot or
	// two would cost more in waves than it saves in bytes.
	leastClassedSlots = 32
	// Layers share a class if that wastes at most this share of a slot.
	classWaste = 0.04
	// Every class gets this many slots, about one step's worth, before any class gets more.
	classFloor = 8
)

// A classPlan is a size of slot, the layers that use it, and how many such slots there are.
type classPlan struct {
	size    int
	slots   int
	layers  []int
	experts int // in all those layers
}

// planClasses cuts a budget into slots, so that every layer can keep the same share of its experts.
// It plans no more slots than there are experts, and none if the largest does not fit.
func planClasses(budget int, layers []Layer) []classPlan {
	var order []int
	total := 0
	for i, l := range layers {
		if l.Experts > 0 {
			order = append(order, i)
			total += l.Experts * l.Slot.size
		}
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(layers[b].Slot.size, layers[a].Slot.size) })

	waste := classWaste
	switch {
	case total <= budget:
		waste = 0
	case budget/layers[order[0]].Slot.size < leastClassedSlots:
		waste = 1
	}
	var plans []classPlan
	for _, i := range order {
		size := layers[i].Slot.size
		if len(plans) == 0 || float64(size) < (1-waste)*float64(plans[len(plans)-1].size) {
			plans = append(plans, classPlan{size: size})
		}
		p := &plans[len(plans)-1]
		p.layers = append(p.layers, i)
		p.experts += layers[i].Experts
	}
	dealSlots(plans, budget)
	return plans
}

// dealSlots gives one slot after another to the class that is worst off, while any fits.
func dealSlots(plans []classPlan, budget int) {
	for {
		var worst *classPlan
		for i := range plans {
			p := &plans[i]
			if p.slots < p.experts && p.size <= budget && (worst == nil || p.wealth() < worst.wealth()) {
				worst = p
			}
		}
		if worst == nil {
			return
		}
		worst.slots++
		budget -= worst.size
	}
}

func (p *classPlan) wealth() float64 {
	if p.slots < classFloor {
		return float64(p.slots - classFloor)
	}
	return float64(p.slots) / float64(p.experts)
}

// planArena is planClasses for an arena, where a budget below one slot means one.
func planArena(budget int, layers []Layer) []classPlan {
	for _, l := range layers {
		if l.Experts > 0 {
			budget = max(budget, l.Slot.size)
		}
	}
	return planClasses(budget, layers)
}

func planTotals(plans []classPlan) (bytes, slots int) {
	for _, p := range plans {
		bytes += p.slots * p.size
		slots += p.slots
	}
	return bytes, slots
}
