package engine

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/sluice/sluice/examples/llm"
)

// A scheduler is the goroutine that runs the steps. Between two of them it hears from the callers, here,
// decides who has memory, in memory.go, and then who reads what, in step.go.
type scheduler struct {
	model    *llm.Model
	stepper  func(context.Context, []llm.Entry)
	size     llm.KVSize
	context  int
	batch    int
	memory   int
	sameBits bool          // a row has the same bits whether it is decoded or read as a prompt
	patience time.Duration // how long a job that waits for its caller may keep others waiting

	// These are shared with the callers.
	mu        sync.Mutex
	arrivals  []*job
	published Stats
	stopped   bool
	woken     signal

	running []*job // in the order in which they got memory
	waiting []*job // in the order in which they will
	cache   prefixCache
	pacer   pacer
	counts  Stats

	// A device that runs out of memory lowers these, until a job ends.
	mostJobs, mostRows int

	// These are kept from one step to the next, for their memory.
	entries          []llm.Entry
	stepped, readers []*job
}

func newScheduler(model *llm.Model, size llm.KVSize, opts Options, sameBits bool) *scheduler {
	s := &scheduler{
		model: model, stepper: model.Step, size: size, context: opts.Model.Context, batch: opts.Batch, memory: opts.KVMemory,
		sameBits: sameBits, patience: time.Second, woken: newSignal(), cache: prefixCache{size: size}, pacer: newPacer(opts.Pause),
	}
	s.liftLimits()
	s.publish()
	return s
}

func (s *scheduler) wake() { s.woken.send() }

func (s *scheduler) submit(j *job) {
	s.mu.Lock()
	if !s.stopped {
		s.arrivals = append(s.arrivals, j)
	}
	s.mu.Unlock()
	context.AfterFunc(j.ctx, s.wake)
	s.wake()
}

// run returns once ctx has ended or the device is lost, with that error.
func (s *scheduler) run(ctx context.Context) error {
	defer s.shutDown()
	for ctx.Err() == nil {
		s.receive()
		s.allot()
		s.publish()
		if soon, ok := s.answersDue(); ok {
			s.sleep(ctx, soon)
		} else if !slices.ContainsFunc(s.running, func(j *job) bool { return !j.away() }) {
			s.sleep(ctx, s.nextStall())
		} else if err := s.step(ctx); err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}

// receive takes in new jobs and answers, and lets go of the jobs that are over.
func (s *scheduler) receive() {
	s.mu.Lock()
	s.waiting, s.arrivals = append(s.waiting, s.arrivals...), nil
	s.published.Waiting = len(s.waiting)
	s.mu.Unlock()
	s.running = slices.DeleteFunc(s.running, s.attend)
	s.waiting = slices.DeleteFunc(s.waiting, s.attend)
}

func (s *scheduler) attend(j *job) (gone bool) {
	if a := j.answer.Swap(nil); a != nil && !j.over {
		j.slow, j.asked = a.at.Sub(j.asked) > s.pacer.grace(), time.Time{}
		if a.token != nil {
			s.accept(j, a.token, a.at)
		}
	}
	if gone = j.gone(); gone && j.seq != nil {
		s.release(j)
		s.liftLimits()
	}
	return gone
}

func (s *scheduler) accept(j *job, token *Token, now time.Time) {
	j.accept(token, now)
	j.bytes = s.size.Bytes(len(j.ids))
	s.counts.GeneratedTokens++
}

// answersDue reports whether to wait a little for a caller who has been quick, and until when. Without
// that, such jobs would miss every other step.
func (s *scheduler) answersDue() (deadline time.Time, ok bool) {
	for _, j := range s.running {
		if !j.away() || j.slow {
			continue
		}
		if deadline = j.asked.Add(s.pacer.grace()); time.Now().Before(deadline) {
			return deadline, true
		}
	}
	return time.Time{}, false
}

// sleep waits for news from a caller, or for a deadline unless that is zero.
func (s *scheduler) sleep(ctx context.Context, deadline time.Time) {
	var due <-chan time.Time
	if !deadline.IsZero() {
		due = time.After(time.Until(deadline))
	}
	select {
	case <-s.woken:
	case <-due:
	case <-ctx.Done():
	}
}

func (s *scheduler) shutDown() {
	s.mu.Lock()
	s.stopped, s.arrivals = true, nil
	s.mu.Unlock()
	for _, j := range s.running {
		free(j.seq)
	}
	s.running, s.waiting = nil, nil
	s.cache.trim(0)
	s.publish()
}

// free closes a sequence, which fails only during its step.
func free(seq *llm.Sequence) { _ = seq.Close() }
