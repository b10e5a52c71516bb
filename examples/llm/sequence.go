package llm

import (
	"context"
	"math/bits"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/ops"
)

// A Sequence is a text that the model has read so far. It is for one goroutine at a time.
type Sequence struct {
	model  *Model
	cache  *ops.KVCache
	ids    []int
	closed bool

	// The results of its last entry.
	logits []float32
	best   []ops.Candidate
}

// NewSequence returns an empty sequence. The first builds the model's graph.
func (m *Model) NewSequence() (*Sequence, error) {
	g, err := m.graphs.take(m)
	if err != nil {
		return nil, err
	}
	m.graphs.put(g)
	return &Sequence{model: m, cache: m.rt.NewKVCache()}, nil
}

// Fork returns a second sequence with the same tokens, whose memory the two share.
func (s *Sequence) Fork() (*Sequence, error) {
	cache, err := s.cache.Fork()
	if err != nil {
		return nil, err
	}
	return &Sequence{model: s.model, cache: cache, ids: s.IDs()}, nil
}

// An AppendOption changes what [Sequence.Append] reports.
type AppendOption func(*appendOptions)

type appendOptions struct {
	allLogits func(rows []float32) error
}

// AllLogits passes f the logits of every new position, in order and some rows at a time. The rows
// last until f returns. An error from f fails the Append.
func AllLogits(f func(rows []float32) error) AppendOption {
	return func(o *appendOptions) { o.allLogits = f }
}

// Append reads ids, and returns the logits for the token after them. They last until the next call,
// which overwrites them.
//
// If it fails, the sequence is as it was. To be sure of that, it takes a [Sequence.Snapshot] first
// if it is given AllLogits or more ids than one chunk.
func (s *Sequence) Append(ctx context.Context, ids []int, opts ...AppendOption) ([]float32, error) {
	var o appendOptions
	for _, opt := range opts {
		opt(&o)
	}
	if err := s.admit(ids); err != nil {
		return nil, err
	}
	chunk := s.model.chunkTokens(o.allLogits != nil)
	if len(s.ids) > 0 && (len(ids) > chunk || o.allLogits != nil) {
		if err := s.Snapshot(); err != nil {
			return nil, err
		}
	}
	before := len(s.ids)
	logits, err := s.read(ctx, ids, chunk, o)
	if err != nil {
		_, _ = s.Rewind(before) // this fails only if the sequence is closed
	}
	return logits, err
}

// Decode reads one id, and returns the best k candidates for the token after it, as an [Entry] does.
func (s *Sequence) Decode(ctx context.Context, id, k int) ([]ops.Candidate, error) {
	entries := []Entry{{Sequence: s, IDs: []int{id}, Best: max(k, 1)}}
	s.model.Step(ctx, entries)
	return entries[0].Candidates, entries[0].Err
}

func (s *Sequence) admit(ids []int) error {
	m := s.model
	switch {
	case len(ids) == 0:
		return errors.New("there are no tokens to read")
	case len(s.ids) == 0 && len(ids) > m.Context():
		return errors.Errorf("the prompt has %d tokens, but the model's context is %d", len(ids), m.Context())
	case len(s.ids)+len(ids) > m.Context():
		return errors.Errorf("%d more tokens after %d do not fit the model's context of %d", len(ids), len(s.ids), m.Context())
	}
	for _, id := range ids {
		if id < 0 || id >= m.Vocabulary() {
			return errors.Errorf("token id %d is outside the vocabulary, whose %d ids are 0 to %d", id, m.Vocabulary(), m.Vocabulary()-1)
		}
	}
	return nil
}

func (s *Sequence) read(ctx context.Context, ids []int, chunk int, o appendOptions) ([]float32, error) {
	entries, done := make([]Entry, 1), 0
	for part := range slices.Chunk(ids, chunk) {
		e := &entries[0]
		*e = Entry{Sequence: s, IDs: part, Prompt: len(ids) > 1}
		if o.allLogits != nil {
			e.AllLogits(o.allLogits)
		} else if done+len(part) < len(ids) {
			e.NoLogits()
		}
		if s.model.Step(ctx, entries); e.Err != nil {
			return nil, e.Err
		}
		done += len(part)
	}
	return entries[0].Logits, nil
}

// ChunkTokens returns how many tokens of a prompt one run should take. Long chunks move each expert
// fewer times, but need more memory. No bit of a result depends on it.
func (m *Model) ChunkTokens() int { return m.chunkTokens(false) }

// AllLogitsTokens is [Model.ChunkTokens] for a run that returns the logits of every position.
func (m *Model) AllLogitsTokens() int { return m.chunkTokens(true) }

func (m *Model) chunkTokens(allLogits bool) int {
	const maxTokens, maxBytes = 4096, 512 << 20
	values := max(m.surveyed.widest, 1) // that a token needs at the widest point
	if allLogits {
		values = max(values, 2*m.Vocabulary())
	}
	for _, l := range m.layers {
		width := l.Router.TopK * (l.Hidden + l.FFN.Width)
		if l.Shared != nil {
			width += l.Hidden + l.Shared.FFN.Width
		}
		values = max(values, width)
	}
	return 1 << (bits.Len(uint(min(max(maxBytes/(4*values), 1), maxTokens))) - 1)
}

// Len returns how many tokens have been read.
func (s *Sequence) Len() int { return len(s.ids) }

// IDs returns the tokens read so far.
func (s *Sequence) IDs() []int { return slices.Clone(s.ids) }

// Snapshot keeps the present length within reach of [Sequence.Rewind], in place of the last
// snapshot's. Only a model with recurrent state or a window needs it; for others it costs nothing.
func (s *Sequence) Snapshot() error { return s.cache.Snapshot() }

// Rewind forgets all but the first n tokens, and returns how many it kept. With recurrent state or a
// window that can be fewer than n: the length at the snapshot, or none.
func (s *Sequence) Rewind(n int) (kept int, err error) {
	if n < 0 {
		return len(s.ids), errors.Errorf("cannot rewind to %d tokens", n)
	}
	if kept, err = s.cache.Rewind(min(n, len(s.ids))); err != nil {
		return len(s.ids), err
	}
	s.ids = s.ids[:kept]
	return kept, nil
}

// Close frees the sequence's memory.
func (s *Sequence) Close() error {
	s.closed = true
	return s.cache.Close()
}
