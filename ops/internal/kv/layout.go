// Package kv is the memory of sequences: pages of keys and values, and recurrent state.
//
// A [Cache] is one sequence's. A [Layout] says where in its pages each op of a graph keeps its part, and
// a [Step] adds rows to some caches in one run.
package kv

import "slices"

// A Store is what one op keeps for a sequence: pages, or else state.
type Store struct {
	PageBytes  int // for kernel.PageTokens positions
	Window     int // if positive, how many positions a row can see
	StateBytes int
	// Lineage stands for how the op's inputs are computed, and tells apart models of one shape.
	Lineage uint64
}

// A Place is where a store lies: at an offset in each page of a group, or in the state.
type Place struct {
	group  int
	Offset int
}

// A group is the stores that have one window. They share their pages, so that a sequence has a few page
// tables and not one for each layer.
type group struct{ window, pageBytes int }

// A Layout is the stores of one graph. A cache can move between graphs whose stores are equal.
type Layout struct {
	stores     []Store
	groups     []group
	stateBytes int
}

// Add appends a store.
func (l *Layout) Add(s Store) Place {
	l.stores = append(l.stores, s)
	if s.PageBytes == 0 {
		place := Place{Offset: l.stateBytes}
		l.stateBytes += aligned(s.StateBytes)
		return place
	}
	i := slices.IndexFunc(l.groups, func(g group) bool { return g.window == s.Window })
	if i < 0 {
		i, l.groups = len(l.groups), append(l.groups, group{window: s.Window})
	}
	l.groups[i].pageBytes += s.PageBytes
	return Place{i, l.groups[i].pageBytes - s.PageBytes}
}

// forgets reports whether a cache loses anything as it grows.
func (l *Layout) forgets() bool {
	return l.stateBytes > 0 || slices.ContainsFunc(l.groups, func(g group) bool { return g.window > 0 })
}
