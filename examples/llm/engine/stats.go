package engine

import "github.com/sluice/sluice/ops"

// Stats describes what an engine holds, as of its last step, and what it has done.
type Stats struct {
	Running, Waiting int // requests
	CachedPrefixes   int
	// Of KVMemory, running requests take KVBytes and the prefix cache CacheBytes. Pages that sequences
	// share count for each of them.
	KVMemory, KVBytes, CacheBytes int

	Steps           int
	PromptTokens    int // that were read
	CachedTokens    int // of prompts, that were not
	GeneratedTokens int
	Preemptions     int // how often a request had to give up its memory, and wait again

	Runtime ops.Stats
}

// Stats returns the present figures, without waiting for a step.
func (e *Engine) Stats() Stats {
	s := e.scheduler
	s.mu.Lock()
	stats := s.published
	stats.Waiting += len(s.arrivals)
	s.mu.Unlock()
	stats.Runtime = e.rt.Stats()
	return stats
}

func (s *scheduler) publish() {
	stats := s.counts
	stats.Running, stats.Waiting, stats.CachedPrefixes = len(s.running), len(s.waiting), len(s.cache.entries)
	stats.KVMemory, stats.KVBytes, stats.CacheBytes = s.memory, s.held(), s.cache.bytes
	s.mu.Lock()
	defer s.mu.Unlock()
	s.published = stats
}
