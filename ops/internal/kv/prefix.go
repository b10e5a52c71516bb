package kv

import (
	"slices"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// A prefix is the memory of a sequence's first tokens. It has a reference to each of its buffers, and
// may write only those that are not shared. The zero prefix is empty.
type prefix struct {
	length int
	layout *Layout
	tables [][]*exec.Buffer // the pages of each group; nil where they have left its window
	state  *exec.Buffer
}

// Pages returns how many pages so many tokens take.
func Pages(tokens int) int { return (tokens + kernel.PageTokens - 1) / kernel.PageTokens }

// firstPage returns the first page that the row at a position can see.
func (g group) firstPage(position int) int {
	if g.window <= 0 {
		return 0
	}
	return max(position-g.window+1, 0) / kernel.PageTokens
}

// share returns a prefix with the same memory.
func (p *prefix) share() prefix {
	twin := prefix{length: p.length, layout: p.layout, state: p.state.Retain()}
	for _, table := range p.tables {
		for _, page := range table {
			page.Retain()
		}
		twin.tables = append(twin.tables, slices.Clone(table))
	}
	return twin
}

// reaches reports whether p has all that a sequence of its first n tokens needs.
func (p *prefix) reaches(n int) bool {
	if n == 0 || n == p.length {
		return true
	}
	for i, g := range p.layout.groups {
		if slices.Contains(p.tables[i][g.firstPage(n):Pages(n)], nil) {
			return false
		}
	}
	return p.state == nil
}

// truncate keeps the first n tokens, which p reaches.
func (p *prefix) truncate(n int) {
	for i, table := range p.tables {
		release(table[Pages(n):])
		p.tables[i] = table[:Pages(n)]
	}
	if p.length = n; n == 0 {
		p.state.Release()
		*p = prefix{}
	}
}

// slide frees the pages that have left a window. It spares one, so that a short rewind loses nothing.
func (p *prefix) slide() {
	for i, g := range p.layout.groups {
		table := p.tables[i]
		for at := g.firstPage(p.length) - 2; at >= 0 && table[at] != nil; at-- {
			release(table[at : at+1])
		}
	}
}

func release(pages []*exec.Buffer) {
	for _, page := range pages {
		page.Release()
	}
	clear(pages)
}
