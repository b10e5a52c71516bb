package llm

import (
	"maps"
	"slices"
)

// Families returns the names of those that have a graph, in order.
func Families() []string { return slices.Sorted(maps.Keys(families)) }
