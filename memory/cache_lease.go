package memory

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

const (
	leaseRoom = 10 // experts that a lease holds with no second allocation: a token's, in most models
	idleUsers = 32 // streams that the cache remembers before it looks for finished ones to forget
)

// Placed is an expert, and the address of its slot.
type Placed struct {
	Expert int
	Addr   device.Ptr
}

// A Lease keeps experts in their slots until it is released. It belongs to one goroutine.
type Lease struct {
	cache        *ExpertCache
	hits, misses []Placed
	slots        []*expertSlot
	early        int       // hits that were prefetched, and so count as misses
	arrivals     []arrival // one for each of misses
	ended        bool

	room struct {
		hits, misses [leaseRoom]Placed
		slots        [leaseRoom]*expertSlot
		arrivals     [leaseRoom]arrival
	}
}

// An arrival is how a miss comes.
type arrival struct {
	layer   int
	load    *expertLoad // if readers were working on it
	written tick        // of its copies from the host tier
}

// A streamUser is a stream that has read the arena.
type streamUser struct {
	clock    streamClock
	released tick   // by its last lease
	followed uint64 // the last of its ticks that the copy stream waits for
}

var errLeaseEnded = errors.Wrap(device.ErrClosed, "the lease has been released")

func newLease(c *ExpertCache) *Lease {
	l := &Lease{cache: c}
	l.hits, l.misses, l.slots = l.room.hits[:0], l.room.misses[:0], l.room.slots[:0]
	l.arrivals = l.room.arrivals[:0]
	return l
}

func (l *Lease) addHit(s *expertSlot) {
	l.slots, l.hits = append(l.slots, s), append(l.hits, Placed{s.key.Expert, s.addr})
	if s.prefetched {
		l.early++
	}
}

func (l *Lease) addMiss(s *expertSlot) {
	l.slots, l.misses = append(l.slots, s), append(l.misses, Placed{s.key.Expert, s.addr})
	l.arrivals = append(l.arrivals, arrival{s.key.Layer, s.load, s.written})
}

// Hits returns the experts that any stream may read at once.
func (l *Lease) Hits() []Placed { return l.hits }

// Misses returns the experts that are on their way, which a stream may read only after Await.
func (l *Lease) Misses() []Placed { return l.misses }

// Await orders later work on s after the loads of the misses. It blocks while their sources are
// being read, but never for a copy. After an error the misses must not be read.
func (l *Lease) Await(ctx context.Context, s device.Stream) error {
	if l.ended {
		return errLeaseEnded
	}
	if s == nil {
		return errors.New("awaiting a lease needs a stream")
	}
	start := time.Now()
	last, err := l.awaitReaders(ctx)
	if slices.ContainsFunc(l.arrivals, func(j arrival) bool { return j.load != nil }) {
		l.cache.stalled.Add(int64(time.Since(start)))
	}
	if err != nil {
		return err
	}
	return last.holdBack(s)
}

// awaitReaders returns the tick of the misses' last copy.
func (l *Lease) awaitReaders(ctx context.Context) (last tick, err error) {
	for _, j := range l.arrivals {
		if j.load != nil {
			if err := j.load.wait(ctx, l.cache.readers.tuning.spin); err != nil {
				return last, err
			}
			j.written = j.load.written
		}
		if j.written.n > last.n {
			last = j.written
		}
	}
	return last, nil
}

// Release ends the lease, and must be called once whatever else has failed. The kernels that read
// its slots have been queued on s, and no slot is rewritten before they have run; s may be nil if
// there are none. The lease ends even if Release returns an error.
func (l *Lease) Release(s device.Stream) (err error) {
	c := l.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	if l.ended {
		return errLeaseEnded
	}
	if s != nil {
		u, forgetErr := c.user(s)
		u.released, err = u.clock.record()
		for _, slot := range l.slots {
			slot.readUntil(u.released)
		}
		err = cmp.Or(err, forgetErr)
	}
	l.end()
	return errors.Wrap(err, "releasing a lease")
}

// end unpins the slots. The caller holds the cache's lock.
func (l *Lease) end() {
	l.ended = true
	for _, s := range l.slots {
		s.unpin()
	}
	l.cache.turns.Release(1)
	l.cache.busy.Done()
}

// user returns the record of a stream, even with an error. Streams come and go without telling the
// cache, so a new one makes it forget those whose work is done.
func (c *ExpertCache) user(s device.Stream) (_ *streamUser, err error) {
	if u := c.users[s]; u != nil {
		return u, nil
	}
	if len(c.users) >= idleUsers {
		for old, u := range c.users {
			done, pollErr := u.released.poll()
			if err = cmp.Or(err, pollErr); done && pollErr == nil {
				err = cmp.Or(err, u.clock.close())
				delete(c.users, old)
			}
		}
	}
	c.users[s] = &streamUser{clock: streamClock{stream: s}}
	return c.users[s], err
}
