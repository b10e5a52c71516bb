package engine

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/examples/llm"
)

// step decodes a token for each job that has read its prompt, and reads a chunk for each of the others.
// It fails only if the device is lost.
func (s *scheduler) step(ctx context.Context) error {
	promptRows, depth := s.compose()
	if promptRows > 0 {
		var done func()
		ctx, done = whileWanted(ctx, s.stepped)
		defer done()
	}
	start := time.Now()
	s.stepper(ctx, s.entries)
	now := time.Now()
	s.counts.Steps++

	var short *llm.Entry // the longest of those that ran out of memory
	whole := true
	for i, j := range s.stepped {
		e := &s.entries[i]
		switch whole = whole && e.Err == nil; {
		case e.Err == nil:
			s.advance(j, e, now)
		case errors.Is(e.Err, device.ErrContextPoisoned):
			return e.Err
		case ctx.Err() != nil:
		case !errors.Is(e.Err, device.ErrOutOfMemory):
			j.end("", e.Err)
		case short == nil || len(e.IDs) > len(short.IDs):
			short = e
		}
	}
	if whole {
		s.pacer.record(promptRows, depth, now.Sub(start))
	} else if short != nil && !s.makeRoom(short) {
		s.running[0].end("", short.Err)
	}
	clear(s.entries)
	clear(s.stepped)
	return nil
}

// compose lists the step's entries, and returns how many of their rows are read as prompts, and how deep.
// Prompts share those rows evenly, so that a short one is not held up by a long one.
func (s *scheduler) compose() (promptRows, depth int) {
	s.entries, s.stepped, s.readers = s.entries[:0], s.stepped[:0], s.readers[:0]
	streaming := false // somebody waits for a next token
	for _, j := range s.running {
		switch at := j.seq.Len(); {
		case j.away():
			streaming = streaming || j.read && !s.stalled(j)
		case at >= s.promptRows(j) || at >= j.prompt && at == len(j.ids)-1:
			s.entries, s.stepped, streaming = append(s.entries, j.entry(at+1, false)), append(s.stepped, j), true
		default:
			s.readers = append(s.readers, j)
			s.pacer.reach(at)
		}
	}
	budget := s.mostRows
	if streaming {
		budget = min(budget, s.pacer.rows)
	}
	slices.SortStableFunc(s.readers, func(a, b *job) int { return cmp.Compare(len(a.ids)-a.seq.Len(), len(b.ids)-b.seq.Len()) })
	for i, j := range s.readers {
		share := max((budget-promptRows)/(len(s.readers)-i), 1)
		e := j.entry(min(j.seq.Len()+share, s.chunkEnd(j)), true)
		s.entries, s.stepped, promptRows = append(s.entries, e), append(s.stepped, j), promptRows+len(e.IDs)
		depth = max(depth, j.seq.Len()+len(e.IDs))
	}
	clear(s.readers)
	return promptRows, depth
}

// chunkEnd returns the next place where a job must pause in reading its prompt.
func (s *scheduler) chunkEnd(j *job) int {
	at, end := j.seq.Len(), s.promptRows(j)
	pause := func(place int) {
		if place > at {
			end = min(end, place)
		}
	}
	if s.size.Forgets() {
		pause(j.branch)
		pause(j.stable)
	}
	if j.shown < j.prompt {
		pause(j.shown)
		pause(at + s.model.AllLogitsTokens())
	}
	return end
}

func (s *scheduler) advance(j *job, e *llm.Entry, now time.Time) {
	if !j.read {
		s.counts.PromptTokens += len(e.IDs)
	}
	s.mark(j)
	if token := j.advance(e, now); token != nil {
		s.accept(j, token, now)
	}
}

// whileWanted returns a context that ends once the callers of all the jobs have left.
func whileWanted(ctx context.Context, jobs []*job) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancel(ctx)
	var staying atomic.Int64
	staying.Store(int64(len(jobs)))
	var stops []func() bool
	for _, j := range jobs {
		stops = append(stops, context.AfterFunc(j.ctx, func() {
			if staying.Add(-1) == 0 {
				cancel()
			}
		}))
	}
	return ctx, func() {
		for _, stop := range stops {
			stop()
		}
		cancel()
	}
}
