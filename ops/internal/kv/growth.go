package kv

import (
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// A growth is a claimed cache on its way to more tokens. It overwrites nothing that the cache or any
// other can see, so a run that fails needs only to let go of it.
type growth struct {
	*Cache
	rows   int
	state  *exec.Buffer   // after the rows
	shared []*exec.Buffer // for each group, the last page if it has been replaced by a copy
}

// begin takes the memory for the rows.
func (g *growth) begin(r *exec.Run) {
	now := &g.now
	g.state, g.shared = r.Alloc(now.layout.stateBytes), g.shared[:0]
	for i, group := range now.layout.groups {
		g.shared = append(g.shared, nil)
		if last := len(now.tables[i]) - 1; now.length%kernel.PageTokens > 0 && now.tables[i][last].Shared() {
			own := r.Alloc(group.pageBytes)
			g.shared[i], now.tables[i][last] = now.tables[i][last], own
			r.Transfer(r.Hold(own), r.Hold(g.shared[i]), group.pageBytes)
		}
		for len(now.tables[i]) < Pages(now.length+g.rows) && r.Err() == nil {
			now.tables[i] = append(now.tables[i], r.Alloc(group.pageBytes))
		}
	}
}

// end advances the cache, or else leaves it as it was. The run's work is over: only now may whoever else
// has a shared page find that it is theirs to write.
func (g *growth) end(ok bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	now := &g.now
	if ok {
		now.length += g.rows
		now.state, g.state = g.state, now.state
		now.slide()
	} else {
		for i, page := range g.shared {
			if page != nil {
				last := &now.tables[i][Pages(now.length)-1]
				g.shared[i], *last = *last, page
			}
		}
		now.truncate(now.length)
	}
	release(g.shared)
	g.state.Release()
	g.busy = false
}
