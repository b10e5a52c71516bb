package llm

import (
	"context"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/ops"
)

// An Entry is one sequence's part in a [Model.Step].
type Entry struct {
	Sequence *Sequence
	IDs      []int
	// Prompt says that a lone id is part of a prompt, as several always are: see [ops.Span].
	Prompt bool
	// Best, from 1 to [ops.MaxTopK], asks for so many Candidates in place of all the Logits.
	Best int
	// Progress, if set, is told how many of the IDs have been read. They go through the layers together,
	// and count in proportion to how far they have come.
	Progress func(done int)

	// Step sets these. They are about the token after IDs, and last until the sequence next reads any.
	Logits     []float32
	Candidates []ops.Candidate
	Err        error // and then the sequence is as it was

	output    ops.Output
	allLogits func(rows []float32) error // given ops.EveryRow
}

// NoLogits spares the step the entry's results, as for a chunk that more of its prompt follows.
func (e *Entry) NoLogits() { e.output, e.Best = ops.NoRow, 1 }

// AllLogits passes f the logits of every position, which last until it returns. An error from f is the
// entry's, though its ids have been read. Give at most [Model.AllLogitsTokens] of them.
func (e *Entry) AllLogits(f func(rows []float32) error) {
	e.output, e.Best, e.allLogits = ops.EveryRow, 0, f
}

func (e *Entry) rows() int {
	return [...]int{ops.LastRow: 1, ops.EveryRow: len(e.IDs), ops.NoRow: 0}[e.output]
}

// Step has many sequences read their ids in one run, which loads each expert once for all of them. Each
// gets the bits that it would get alone, and fails or succeeds by itself.
//
// Memory grows with the ids of all entries, so feed a long prompt [Model.ChunkTokens] at a time.
func (m *Model) Step(ctx context.Context, entries []Entry) {
	admitted := 0
	for i := range entries {
		e := &entries[i]
		if e.Logits, e.Candidates, e.Err = nil, nil, m.admit(e, entries[:i]); e.Err == nil {
			admitted++
		}
	}
	if admitted == 0 {
		return
	}
	g, err := m.graphs.take(m)
	if err == nil {
		err = g.run(ctx, entries, progressOf(entries))
		m.graphs.put(g)
	}
	for i := 0; i < len(entries) && err != nil; i++ {
		switch e := &entries[i]; {
		case e.Err != nil:
		case admitted == 1 || ctx.Err() != nil:
			e.Err = err
		default: // the cause may be another's, such as a prompt that does not fit in memory
			m.Step(ctx, entries[i:i+1])
		}
	}
}

// progressOf returns the function that tells entries how far a run has come, or nil if none asks.
func progressOf(entries []Entry) func(op, all int) {
	if !slices.ContainsFunc(entries, func(e Entry) bool { return e.Progress != nil }) {
		return nil
	}
	return func(op, all int) {
		for _, e := range entries {
			if e.Progress != nil && e.Err == nil {
				e.Progress(len(e.IDs) * (op - 1) / all)
			}
		}
	}
}

func (m *Model) admit(e *Entry, earlier []Entry) error {
	switch s := e.Sequence; {
	case s == nil || s.model != m:
		return errors.New("the sequence is nil, or another model's")
	case s.closed:
		return errors.Wrap(device.ErrClosed, "the sequence is closed")
	case slices.ContainsFunc(earlier, func(other Entry) bool { return other.Sequence == s }):
		return errors.New("the sequence has an earlier entry in this step")
	case e.Best < 0 || e.Best > ops.MaxTopK:
		return errors.Errorf("cannot find the best %d tokens: the most is %d", e.Best, ops.MaxTopK)
	}
	return e.Sequence.admit(e.IDs)
}
