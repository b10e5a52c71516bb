package streams

import (
	"slices"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// keptStreams is how many streams there must be before owners take over each other's idle ones.
const keptStreams = 32

// NewPerOwner returns an allocator that gives each Hints.Owner streams of its own, made on first
// use: one for each priority of its kernels, and one for its transfers.
//
// No two owners hold a stream at once, and an owner gets the same one each time. But once there
// are 32 streams, a newcomer takes over the idle one that was acquired longest ago, so that owners
// who come and go do not use up the device.
func NewPerOwner(dev device.Device) Allocator { return &perOwner{dev: dev} }

// A claim is what makes two hints get the same stream.
type claim struct {
	owner    uint64
	priority device.Priority
	transfer bool
}

type perOwner struct {
	dev device.Device

	mu       sync.Mutex
	all      loans
	claims   []claim // of each loan
	acquires uint64
	closed   bool
}

func (p *perOwner) Device() device.Device { return p.dev }

func (p *perOwner) Acquire(h Hints) (device.Stream, error) {
	if err := h.validate(); err != nil {
		return nil, err
	}
	c := claim{owner: h.Owner, priority: h.Priority}
	if h.Workload == Transfer {
		c = claim{owner: h.Owner, transfer: true}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, errClosed
	}
	i := slices.Index(p.claims, c)
	if i < 0 && len(p.all) >= keptStreams {
		i = p.stalest(c)
	}
	if i < 0 {
		s, err := p.dev.NewStream(c.priority)
		if err != nil {
			return nil, errors.Wrapf(err, "creating a stream for owner %d", h.Owner)
		}
		i, p.all, p.claims = len(p.all), append(p.all, &loan{stream: s}), append(p.claims, c)
	}
	p.acquires++
	l := p.all[i]
	p.claims[i], l.holders, l.lastAt = c, l.holders+1, p.acquires
	return l.stream, nil
}

// stalest returns the idle stream of c's kind that was acquired longest ago, or -1.
func (p *perOwner) stalest(c claim) int {
	best := -1
	for i, l := range p.all {
		fits := p.claims[i].priority == c.priority && p.claims[i].transfer == c.transfer
		if fits && l.holders == 0 && (best < 0 || l.lastAt < p.all[best].lastAt) {
			best = i
		}
	}
	return best
}

func (p *perOwner) Release(s device.Stream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.all.release(s)
}

func (p *perOwner) Close() error {
	p.mu.Lock()
	all := p.all
	p.all, p.claims, p.closed = nil, nil, true
	p.mu.Unlock()
	return all.close()
}
