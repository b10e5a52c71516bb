package main

import (
	"io"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/trace"
	"github.com/sluice/sluice/memory"
)

// A simulation drives a policy as the cache does, with slots of one size and no bytes to move.
type simulation struct {
	policy      memory.Policy
	slots, free int
	held        [][]bool // by layer and expert
	hits, uses  int

	layer  int
	pinned []int // the experts of the present wave
}

func newSimulation(h trace.Header, slots int, policy memory.Policy) *simulation {
	s := &simulation{policy: policy, slots: slots, free: slots}
	for range h.Layers {
		s.held = append(s.held, make([]bool, h.Experts))
	}
	policy.Start(slices.Repeat([]int{h.Experts}, h.Layers))
	return s
}

func (s *simulation) hitRate() float64 { return 100 * float64(s.hits) / float64(s.uses) }

func (s *simulation) step(layer int, experts []int) {
	s.layer, s.pinned = layer, s.pinned[:0]
	for _, e := range experts {
		if s.held[layer][e] {
			s.pinned = append(s.pinned, e)
		}
	}
	s.hits, s.uses = s.hits+len(s.pinned), s.uses+len(experts)
	hits := slices.Clone(s.pinned)
	s.policy.Step(layer, experts)
	for _, e := range experts {
		if !slices.Contains(hits, e) {
			s.load(e)
		}
	}
}

func (s *simulation) load(expert int) {
	if len(s.pinned) == s.slots {
		s.pinned = s.pinned[:0] // the next wave
	}
	if s.free > 0 {
		s.free--
	} else {
		victim, _ := s.policy.Victim(s.unpinned)
		s.policy.Remove(victim)
		s.held[victim.Layer][victim.Expert] = false
	}
	s.policy.Add(memory.ExpertKey{Layer: s.layer, Expert: expert})
	s.held[s.layer][expert], s.pinned = true, append(s.pinned, expert)
}

func (s *simulation) unpinned(k memory.ExpertKey) bool {
	return k.Layer != s.layer || !slices.Contains(s.pinned, k.Expert)
}

// replay runs every token of a trace through every simulation.
func replay(r *trace.Reader, simulations []*simulation) error {
	experts := make([]int, r.TopK)
	for tokens := 0; ; tokens++ {
		token, err := r.Next()
		switch {
		case errors.Is(err, io.EOF) && tokens == 0:
			return errors.New("the trace has no tokens")
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
		for layer := range r.Layers {
			for k := range experts {
				experts[k] = int(token.IDs[layer*r.TopK+k])
			}
			for _, s := range simulations {
				s.step(layer, experts)
			}
		}
	}
}
