package memory

// An ExpertKey names an expert, by its layer's index in the arena and its own in the layer.
type ExpertKey struct{ Layer, Expert int }

// A Policy chooses which expert gives up its slot. The cache makes one for each class of slot in
// each tier, and never calls one from two goroutines at once. A policy decides only how often the
// cache misses, never what it serves. If one panics, the cache refuses all later requests.
type Policy interface {
	// Start comes first, with the number of experts in each layer: zero for another class's layers.
	Start(experts []int)
	// Step says that a layer runs and uses these experts, held or not. Prompts are not reported.
	// It must not keep the slice.
	Step(layer int, experts []int)
	// Add says that an expert got a slot: for a step, for a prompt, or to fill the arena.
	Add(ExpertKey)
	// Remove says that an expert lost its slot.
	Remove(ExpertKey)
	// Victim returns the held expert that is least worth keeping among those allowed, if any is.
	// No expert that lacks a slot is allowed.
	Victim(allowed func(ExpertKey) bool) (ExpertKey, bool)
}

// A ranker is a policy that finds many victims faster together than one by one.
type ranker interface {
	// rank appends up to n held experts to dst, the least worth keeping first.
	rank(dst []ExpertKey, n int) []ExpertKey
}

// LRU returns the policy that evicts the least recently used expert. Layers run in a cycle, so it
// never hits in a cache that is smaller than one token's experts.
func LRU() Policy { return new(lruPolicy) }

type lruPolicy struct {
	nodes [][]lruNode
	steps []int   // how often each layer has run
	root  lruNode // of a circular list of the held experts, in which next is the least recent
}

type lruNode struct {
	key        ExpertKey
	step       int // the last step of its layer that used it
	prev, next *lruNode
}

func (p *lruPolicy) Start(experts []int) {
	p.root.prev, p.root.next = &p.root, &p.root
	p.steps = make([]int, len(experts))
	p.nodes = make([][]lruNode, len(experts))
	for layer, n := range experts {
		p.nodes[layer] = make([]lruNode, n)
	}
}

func (p *lruPolicy) Step(layer int, experts []int) {
	p.steps[layer]++
	for _, e := range experts {
		n := &p.nodes[layer][e]
		n.step = p.steps[layer]
		if n.next != nil {
			n.unlink()
			n.linkAfter(p.root.prev)
		}
	}
}

func (p *lruPolicy) Add(k ExpertKey) {
	n := &p.nodes[k.Layer][k.Expert]
	n.key = k
	if n.step > 0 && n.step == p.steps[k.Layer] {
		n.linkAfter(p.root.prev)
	} else {
		n.linkAfter(&p.root) // no step asked for it
	}
}

func (p *lruPolicy) Remove(k ExpertKey) { p.nodes[k.Layer][k.Expert].unlink() }

func (p *lruPolicy) Victim(allowed func(ExpertKey) bool) (ExpertKey, bool) {
	for n := p.root.next; n != &p.root; n = n.next {
		if allowed(n.key) {
			return n.key, true
		}
	}
	return ExpertKey{}, false
}

func (n *lruNode) linkAfter(at *lruNode) {
	n.prev, n.next = at, at.next
	n.prev.next, n.next.prev = n, n
}

func (n *lruNode) unlink() {
	n.prev.next, n.next.prev = n.next, n.prev
	n.prev, n.next = nil, nil
}
