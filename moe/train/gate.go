package train

import "sync"

// A gate keeps runs and updates apart. It differs from a sync.RWMutex in that a run which is already
// inside some gate may enter ahead of a waiting update, and in that it can be shut for good.
//
// Only one goroutine at a time may call exclude.
type gate struct {
	mu      sync.Mutex
	changed sync.Cond
	runs    int
	wanted  bool  // by an update, which goes ahead once runs is zero
	shut    error // why no run may enter again
}

func newGate() *gate {
	g := &gate{}
	g.changed.L = &g.mu
	return g
}

func (g *gate) enter(nested bool) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.wanted && (g.runs == 0 || !nested) {
		g.changed.Wait()
	}
	if g.shut == nil {
		g.runs++
	}
	return g.shut
}

func (g *gate) leave() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.runs--; g.runs == 0 {
		g.changed.Broadcast()
	}
}

// exclude waits for the runs inside to leave, and keeps others out until admit.
func (g *gate) exclude() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for g.wanted = true; g.runs > 0; {
		g.changed.Wait()
	}
}

// admit lets runs in again or, if err is not nil, turns them all away with it.
func (g *gate) admit(err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.wanted, g.shut = false, err
	g.changed.Broadcast()
}
