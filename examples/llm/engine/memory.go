package engine

import (
	"slices"
	"time"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/chat"
)

// A job is charged for the tokens that it has, not for those that it may get. When the jobs outgrow the
// memory, the one that started last is preempted: it gives up its sequence, and later reads it again. The
// first always goes on, as the memory holds a whole context, so none starves.

// headroom is how many more tokens each job must have room for, before another joins them.
const headroom = 128

// allot decides which jobs run, and leaves the prefix cache what they do not need.
func (s *scheduler) allot() {
	for len(s.running) > 1 && s.held() > s.memory {
		s.preempt(len(s.running) - 1)
	}
	for next := s.nextInLine(); next >= 0; next = s.nextInLine() {
		j := s.waiting[next]
		if s.fits(j) {
			s.waiting = slices.Delete(s.waiting, next, next+1)
			s.start(j)
		} else if stalled := slices.IndexFunc(s.running, s.stalled); stalled >= 0 {
			s.preempt(stalled)
		} else {
			break
		}
	}
	s.cache.trim(s.memory - s.held())
}

func (s *scheduler) nextInLine() int {
	return slices.IndexFunc(s.waiting, func(j *job) bool { return !j.away() && !s.follows(j) })
}

// follows reports whether a running job has yet to read some of a long prefix of j, and has it save that.
func (s *scheduler) follows(j *job) bool {
	for _, leader := range s.running {
		at := leader.seq.Len()
		if leader.away() || at >= leader.prompt {
			continue
		}
		if common := chat.CommonPrefix(leader.ids[:leader.prompt], s.reusable(j)); common >= leastBranch && common > at {
			if s.size.Forgets() && common < leader.stable && (leader.branch <= at || common < leader.branch) {
				leader.branch = common
			}
			return true
		}
	}
	return false
}

func (s *scheduler) held() (bytes int) {
	for _, j := range s.running {
		bytes += j.bytes
	}
	return bytes
}

func (s *scheduler) fits(j *job) bool {
	if len(s.running) >= s.mostJobs {
		return false
	}
	soon := func(j *job) int { return s.size.Bytes(min(len(j.ids)+headroom, j.limit)) }
	bytes := soon(j)
	for _, other := range s.running {
		bytes += soon(other)
	}
	return bytes <= s.memory
}

func (s *scheduler) stalled(j *job) bool { return j.away() && time.Since(j.asked) >= s.patience }

// nextStall returns when a running job, all of which are away, must make way for one that waits, or zero.
func (s *scheduler) nextStall() time.Time {
	if len(s.running) == 0 || s.nextInLine() < 0 {
		return time.Time{}
	}
	return slices.MinFunc(s.running, func(a, b *job) int { return a.asked.Compare(b.asked) }).asked.Add(s.patience)
}

// promptRows returns how many of a job's ids may be read as a prompt. The others must be decoded, also
// when they are read again, and no other job may use their rows.
func (s *scheduler) promptRows(j *job) int {
	if s.sameBits {
		return len(j.ids)
	}
	return j.prompt
}

// reusable returns the ids that a job need not read itself.
func (s *scheduler) reusable(j *job) []int {
	if j.shown < j.prompt {
		return j.ids[:j.shown]
	}
	return j.ids[:min(s.promptRows(j), len(j.ids)-1)] // the last is read for its logits
}

// start gives a job a sequence, with as many of its ids as the cache or a running job has read.
func (s *scheduler) start(j *job) {
	wanted := s.reusable(j)
	offers := s.cache.offers(wanted)
	for _, other := range s.running {
		offers = append(offers, offer{other.seq, chat.CommonPrefix(other.ids[:min(other.seq.Len(), s.promptRows(other))], wanted)})
	}
	seq, common := s.cache.fork(offers)
	if seq == nil {
		var err error
		if seq, err = s.model.NewSequence(); err != nil {
			j.end("", err)
			return
		}
	}
	j.seq, j.bytes, j.branch = seq, s.size.Bytes(len(j.ids)), 0
	if common-seq.Len() >= leastBranch && common < j.stable {
		j.branch = common
	}
	s.mark(j)
	if j.started.IsZero() {
		j.started, j.cached = time.Now(), seq.Len()
		s.counts.CachedTokens += j.cached
	}
	s.running = append(s.running, j)
}

// mark saves a job's state, if it has come to a place that later prompts may go on from.
func (s *scheduler) mark(j *job) {
	switch at := j.seq.Len(); at {
	case 0:
	case j.branch:
		s.cache.keep(j.seq, at)
	case j.stable:
		_ = j.seq.Snapshot() // this fails only if the sequence is closed
	}
}

// release takes a job's sequence, and caches what others may use of it.
func (s *scheduler) release(j *job) {
	s.cache.keep(j.seq, s.promptRows(j))
	free(j.seq)
	j.seq = nil
}

func (s *scheduler) preempt(i int) {
	j := s.running[i]
	s.release(j)
	s.running, s.waiting = slices.Delete(s.running, i, i+1), slices.Insert(s.waiting, 0, j)
	s.counts.Preemptions++
}

// makeRoom answers a step that ran out of the device's memory, as it can where others use that too. It
// reports whether there was anything to give up.
func (s *scheduler) makeRoom(failed *llm.Entry) bool {
	const fewRows = 32
	switch rows := len(failed.IDs); {
	case len(s.cache.entries) > 0:
	case rows > fewRows:
		s.mostRows = rows / 2
	case len(s.running) > 1:
		s.preempt(len(s.running) - 1)
		s.mostJobs = len(s.running)
	default:
		return false
	}
	s.cache.trim(0)
	return true
}

func (s *scheduler) liftLimits() {
	s.mostJobs, s.mostRows = s.batch, min(s.model.ChunkTokens(), s.context)
}
