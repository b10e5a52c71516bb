package llm

import (
	"cmp"
	"context"
	"math/bits"
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/ops"
)

// A Sequence is a text that the model has read so far. It is for one goroutine at a time.
type Sequence struct {
	model   *Model
	cache   *ops.KVCache
	feed    *ops.Feed
	machine *ops.Machine
	logits  node
	rows    int // of logits that the next run is to make
	ids     []int
}

// NewSequence returns an empty sequence, with one graph that serves prompts and single tokens.
func (m *Model) NewSequence() (*Sequence, error) {
	s := &Sequence{model: m, cache: m.rt.NewKVCache(), rows: 1}
	if err := s.build(); err != nil {
		s.cache.Close()
		return nil, err
	}
	return s, nil
}

func (s *Sequence) build() (err error) {
	g := gorgonia.NewGraph()
	if s.feed, err = ops.NewFeed(g, tensor.Int, 1); err != nil {
		return err
	}
	d := &drawing{Model: s.model, cache: s.cache}
	if s.logits = d.draw(s.feed.Node(), func() int { return s.rows }); d.err != nil {
		return d.err
	}
	s.machine, err = ops.NewMachine(g)
	return err
}

// An AppendOption changes what [Sequence.Append] reports.
type AppendOption func(*appendOptions)

type appendOptions struct {
	allLogits func(rows []float32) error
	progress  func(done, total int)
}

// AllLogits passes f the logits of every new position, in order and some rows at a time. The rows
// last until f returns. An error from f fails the Append.
func AllLogits(f func(rows []float32) error) AppendOption {
	return func(o *appendOptions) { o.allLogits = f }
}

// Progress tells f how many of the ids have been read. A chunk of them goes through the layers
// together, and counts in proportion to how far it has come.
func Progress(f func(done, total int)) AppendOption {
	return func(o *appendOptions) { o.progress = f }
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
	logits, err := s.read(ctx, ids, chunk, o)
	if err != nil {
		// Undoing fails only if the runtime does, which the next Append then reports.
		kept, _ := s.cache.Rewind(len(s.ids))
		s.ids = s.ids[:min(kept, len(s.ids))]
		return nil, err
	}
	s.ids = append(s.ids, ids...)
	return logits, nil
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

func (s *Sequence) read(ctx context.Context, ids []int, chunk int, o appendOptions) (logits []float32, err error) {
	done := 0
	defer s.machine.OnProgress(nil)
	for part := range slices.Chunk(ids, chunk) {
		if s.rows = 1; o.allLogits != nil {
			s.rows = len(part)
		}
		if before := done; o.progress != nil {
			s.machine.OnProgress(func(step, steps int) { o.progress(before+len(part)*(step-1)/steps, len(ids)) })
		}
		if logits, err = s.run(ctx, part); err != nil {
			return nil, err
		}
		if rows := logits; o.allLogits != nil {
			logits = slices.Clone(rows[len(rows)-s.model.Vocabulary():])
			if err := o.allLogits(rows); err != nil {
				return nil, err
			}
		}
		if done += len(part); o.progress != nil {
			o.progress(done, len(ids))
		}
	}
	return logits, nil
}

func (s *Sequence) run(ctx context.Context, ids []int) ([]float32, error) {
	s.feed.Set(tensor.New(tensor.WithShape(len(ids)), tensor.WithBacking(ids)))
	if err := s.machine.Run(ctx); err != nil {
		return nil, err
	}
	return s.logits.Value().(*tensor.Dense).Float32s(), nil
}

// chunkTokens returns how many tokens of a prompt one run takes. Long chunks move each expert
// fewer times, but need more memory. The choice depends on shapes alone, as it affects rounding.
func (m *Model) chunkTokens(allLogits bool) int {
	const maxTokens, maxBytes = 4096, 512 << 20
	values := 1 // that a token needs at the widest point
	if allLogits {
		values = 2 * m.Vocabulary()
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

// IDs returns the tokens read so far.
func (s *Sequence) IDs() []int { return slices.Clone(s.ids) }

// Snapshot keeps the present length within reach of [Sequence.Rewind], in place of the last
// snapshot's. Only a model with recurrent state needs it; for others it costs nothing.
func (s *Sequence) Snapshot() error { return s.cache.Snapshot() }

// Rewind forgets all but the first n tokens, and returns how many it kept. With recurrent state that
// can be fewer than n: the length at the snapshot, or none.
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
func (s *Sequence) Close() error { return cmp.Or(s.machine.Close(), s.cache.Close()) }
