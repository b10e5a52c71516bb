package streams

import (
	"cmp"
	"slices"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// A PooledAllocator lends out a fixed set of streams, in three classes.
//
// With two streams or more, one carries all transfers and nothing else. With three or more, the
// others are split as well: Short work and work of High priority get the streams of High priority,
// and Long work gets the rest. If the streams all have one priority, a quarter of them stand in
// for those of High priority.
//
// Within a class, Acquire returns the stream with the fewest holders, and goes round among equals.
type PooledAllocator struct {
	dev                         device.Device
	all, urgent, bulk, transfer loans
	owned                       bool

	mu       sync.Mutex
	acquires uint64
	closed   bool
}

var _ Allocator = (*PooledAllocator)(nil)

// New makes a pool of distinct streams of one device. They stay the caller's: Close leaves them open.
func New(streams []device.Stream) (*PooledAllocator, error) {
	if len(streams) == 0 {
		return nil, errors.New("a pool needs at least one stream")
	}
	var all loans
	for i, s := range streams {
		switch {
		case s == nil:
			return nil, errors.Errorf("stream %d is nil", i)
		case s.Device() != streams[0].Device():
			return nil, errors.Errorf("stream %d belongs to another device or context than stream 0", i)
		case slices.Index(streams, s) < i:
			return nil, errors.Errorf("stream %d is stream %d again", i, slices.Index(streams, s))
		}
		all = append(all, &loan{stream: s})
	}
	return newPool(streams[0].Device(), all, false), nil
}

// WithSize makes a pool of count new streams. If one cannot be made, it closes the others; the
// error matches [device.ErrContextPoisoned] if the device is lost.
func WithSize(dev device.Device, count int) (*PooledAllocator, error) {
	if count < 1 {
		return nil, errors.Errorf("a pool needs at least one stream, not %d", count)
	}
	var all loans
	for i := range count {
		priority := device.Normal
		if count >= 3 && i < urgentShare(count-1) {
			priority = device.High
		}
		s, err := dev.NewStream(priority)
		if err != nil {
			_ = all.close() // they are idle, so this can only repeat the cause
			return nil, errors.Wrapf(err, "creating stream %d of %d", i+1, count)
		}
		all = append(all, &loan{stream: s})
	}
	return newPool(dev, all, true), nil
}

// NewSingle returns an allocator that runs all work, transfers included, on one new stream.
func NewSingle(dev device.Device) (Allocator, error) {
	p, err := WithSize(dev, 1)
	if err != nil {
		return nil, err
	}
	return p, nil
}

func urgentShare(computeStreams int) int { return max(1, computeStreams/4) }

func newPool(dev device.Device, all loans, owned bool) *PooledAllocator {
	p := &PooledAllocator{dev: dev, all: all, urgent: all, bulk: all, transfer: all, owned: owned}
	if len(all) == 1 {
		return p
	}
	var high, normal loans
	for _, l := range all {
		if l.stream.Priority() == device.High {
			high = append(high, l)
		} else {
			normal = append(normal, l)
		}
	}
	// Priority means nothing to a copy, so transfers take from the group that can better spare one.
	donor := &normal
	if len(high) > len(normal) {
		donor = &high
	}
	last := len(*donor) - 1
	*donor, p.transfer = (*donor)[:last], (*donor)[last:]

	switch compute := slices.Concat(high, normal); {
	case len(high) > 0 && len(normal) > 0:
		p.urgent, p.bulk = high, normal
	case len(compute) == 1:
		p.urgent, p.bulk = compute, compute
	default:
		n := urgentShare(len(compute))
		p.urgent, p.bulk = compute[:n], compute[n:]
	}
	return p
}

// Size returns the number of streams in the pool.
func (p *PooledAllocator) Size() int { return len(p.all) }

// Device returns the device that the streams belong to.
func (p *PooledAllocator) Device() device.Device { return p.dev }

// Acquire returns the least loaded stream of the class that fits h.
func (p *PooledAllocator) Acquire(h Hints) (device.Stream, error) {
	if err := h.validate(); err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, errClosed
	}
	l := slices.MinFunc(p.class(h), func(a, b *loan) int {
		return cmp.Or(cmp.Compare(a.holders, b.holders), cmp.Compare(a.lastAt, b.lastAt))
	})
	p.acquires++
	l.holders, l.lastAt = l.holders+1, p.acquires
	return l.stream, nil
}

func (p *PooledAllocator) class(h Hints) loans {
	switch {
	case h.Workload == Transfer:
		return p.transfer
	case h.Workload == Short || h.Priority == device.High:
		return p.urgent
	default:
		return p.bulk
	}
}

// Release ends one Acquire of s. It ignores a stream that is not on loan.
func (p *PooledAllocator) Release(s device.Stream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.all.release(s)
}

// Close ends the lending. If the pool made its streams, it waits for their work and closes them.
func (p *PooledAllocator) Close() error {
	p.mu.Lock()
	open := !p.closed
	p.closed = true
	p.mu.Unlock()
	if open && p.owned {
		return p.all.close()
	}
	return nil
}
