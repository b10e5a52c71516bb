package memory

import (
	"math"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// A timeline is what a heap knows of one stream's progress.
//
// Recording an event at every Free would cost more than the rest of the heap together. Instead
// the stream's work is divided into epochs, and memory notes the epoch in which it was last
// touched. An epoch ends only when someone else has to wait for it, by an event recorded then or
// by a Sync. The price is that they also wait for whatever was queued in the meantime.
type timeline struct {
	stream device.Stream
	event  device.Event // made when first needed

	now      uint64               // the epoch of work queued now; starts at 1
	recorded uint64               // event stands for the epochs up to this one
	finished uint64               // the epochs up to this one are known to have run
	behind   map[*timeline]uint64 // later work here already waits for these epochs of others
}

// everyEpoch is later than all epochs. A touch has it while its work is yet to be queued, and a
// timeline has finished it once its stream is closed.
const everyEpoch = math.MaxUint64

// A touch says that work of some epoch uses a piece of memory.
type touch struct {
	line  *timeline
	epoch uint64
}

func (t touch) finished() bool { return t.epoch <= t.line.finished }

// touches has at most one touch per stream, the latest. Nearly always it has just one.
type touches []touch

func (ts *touches) add(t touch) {
	for i := range *ts {
		if old := &(*ts)[i]; old.line == t.line {
			old.epoch = max(old.epoch, t.epoch)
			return
		}
	}
	if len(*ts) > 0 {
		*ts = slices.DeleteFunc(*ts, touch.finished)
	}
	*ts = append(*ts, t)
}

func (ts *touches) addAll(more touches) {
	for _, t := range more {
		ts.add(t)
	}
}

// onlyBy reports whether no stream but l's is among ts.
func (ts touches) onlyBy(l *timeline) bool {
	return len(ts) == 0 || len(ts) == 1 && ts[0].line == l
}

// wait blocks the host until the work of ts has ended, so that its memory can be released.
func (ts touches) wait() error {
	for _, t := range ts {
		if !t.finished() {
			if err := t.line.sync(); !workHasEnded(err) {
				return err
			}
		}
	}
	return nil
}

// workHasEnded reports whether a Sync that returned err leaves the stream's memory free to be
// released: its work has run, or never will.
func workHasEnded(err error) bool {
	return err == nil || errors.Is(err, device.ErrClosed) || errors.Is(err, device.ErrContextPoisoned)
}

// endEpoch returns the present epoch and starts the next.
func (l *timeline) endEpoch() uint64 {
	l.now++
	return l.now - 1
}

func (l *timeline) sync() error {
	epoch := l.endEpoch()
	return l.synced(epoch, l.stream.Sync())
}

// synced takes note of the result of a Sync that began after epoch had ended. That the stream's
// owner has closed it is no error: all its work has run.
func (l *timeline) synced(epoch uint64, err error) error {
	switch {
	case errors.Is(err, device.ErrClosed):
		l.finished = everyEpoch
	case err != nil:
		return err
	default:
		l.finished = max(l.finished, epoch)
	}
	return nil
}

// record makes the event stand for all the work queued so far, or finds that work finished.
func (l *timeline) record() error {
	if l.event == nil {
		event, err := l.stream.Device().NewEvent()
		if err != nil {
			return err
		}
		l.event = event
	}
	if err := l.stream.Record(l.event); errors.Is(err, device.ErrClosed) {
		return l.sync() // its Close may still be waiting for work
	} else if err != nil {
		return err
	}
	l.recorded = l.endEpoch()
	return nil
}

// follow holds back later work on l until the work of ts has run. The host does not wait.
func (l *timeline) follow(ts touches) error {
	for _, t := range ts {
		if t.line == l || t.finished() || l.behind[t.line] >= t.epoch {
			continue
		}
		if t.line.recorded < t.epoch {
			if err := t.line.record(); err != nil {
				return errors.Wrap(err, "marking another stream's work")
			}
			if t.finished() {
				continue
			}
		}
		if err := l.stream.Wait(t.line.event); err != nil {
			return errors.Wrap(err, "waiting for another stream's work")
		}
		l.behind[t.line] = t.line.recorded
	}
	return nil
}

// timelines holds the timeline of every stream that a heap has seen and that may still be open.
type timelines struct {
	byStream map[device.Stream]*timeline
	last     *timeline // spares most calls the map
	pruned   int       // how many the latest pruning left
}

// of returns the timeline of s, or nil if s is nil.
func (ls *timelines) of(s device.Stream) *timeline {
	if ls.last != nil && ls.last.stream == s {
		return ls.last
	}
	if s == nil {
		return nil
	}
	if ls.last = ls.byStream[s]; ls.last == nil {
		if len(ls.byStream) >= 2*ls.pruned+16 {
			ls.prune()
		}
		ls.last = &timeline{stream: s, now: 1, behind: map[*timeline]uint64{}}
		ls.byStream[s] = ls.last
	}
	return ls.last
}

// prune forgets closed streams, lest a program that opens one per request grow for ever. Only a
// call on a stream shows that it is closed. After a failure its timeline just stays for now.
func (ls *timelines) prune() {
	for _, l := range ls.byStream {
		if l.record() == nil && l.finished == everyEpoch {
			_ = ls.forget(l)
		}
	}
	ls.pruned = len(ls.byStream)
}

func (ls *timelines) forget(l *timeline) error {
	if l.event != nil {
		if err := l.event.Close(); err != nil {
			return errors.Wrap(err, "closing an event")
		}
	}
	l.event, l.behind = nil, nil
	delete(ls.byStream, l.stream)
	for _, other := range ls.byStream {
		delete(other.behind, l)
	}
	return nil
}
