package exec

import (
	"math/bits"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// chunkValues is the usual limit on one of a readback's chunks: 8 MiB.
const chunkValues = 2 << 20

// A readback brings a stream of values from the device to the host without stopping the run. Its two
// chunks take turns: copies fill one while a goroutine unpacks the other. Deliveries keep their
// order.
//
// It holds the run's staging memory, so nothing else may stage until it is closed.
type readback struct {
	run      *Queue
	capacity int // of a chunk, in values
	filling  *chunk
	sent     *chunk
	unpacked chan error // nil unless sent is being unpacked
}

type chunk struct {
	memory     device.Pinned
	used       int // values
	landed     device.Event
	deliveries []func() error
}

// newReadback returns a readback for about total values, of which whole must fit in one chunk.
func newReadback(r *Queue, total, whole int) *readback {
	// Powers of two keep the staging memory from growing a little at each step.
	capacity := 1 << bits.Len(uint(max(min(total, chunkValues), whole, 1)-1))
	c := &readback{run: r, capacity: capacity, filling: &chunk{}, sent: &chunk{}}
	staged := r.stage(2 * 4 * capacity)
	for i, p := range []*chunk{c.filling, c.sent} {
		if r.err != nil {
			break
		}
		p.memory = cut(staged, 4*i*capacity, 4*capacity)
		if event, err := r.core.dev.NewEvent(); r.ok(err) {
			p.landed = event
		}
	}
	return c
}

// makeRoom sends the current chunk off, unless n more values fit in it.
func (c *readback) makeRoom(n int) {
	if c.filling.used+n > c.capacity {
		c.send()
	}
}

// fetch queues a copy of n values, for which there must be room, and returns where they will be.
func (c *readback) fetch(src device.Ptr, n int) []float32 {
	if c.run.err != nil {
		return nil
	}
	p, at := c.filling, c.filling.used
	p.used += n
	c.run.Copy(p.memory.Ptr.Add(4*at), src, 4*n)
	return Values[float32](p.memory.Bytes)[at:p.used:p.used]
}

// onArrival has deliver called, on another goroutine, once all that was fetched so far has landed.
func (c *readback) onArrival(deliver func() error) {
	c.filling.deliveries = append(c.filling.deliveries, deliver)
}

func (c *readback) send() {
	r, p := c.run, c.filling
	if r.err == nil {
		r.Fail(r.stream.Record(p.landed))
	}
	if c.wait(); r.err != nil {
		return
	}
	unpacked := make(chan error, 1)
	go func() { unpacked <- p.unpack() }()
	c.filling, c.sent, c.unpacked = c.sent, p, unpacked
}

func (c *readback) wait() {
	if c.unpacked != nil {
		c.run.Fail(<-c.unpacked)
		c.unpacked = nil
	}
}

func (p *chunk) unpack() (err error) {
	defer func() {
		if cause := recover(); cause != nil { // a user's source, on a goroutine that nobody else guards
			err = errors.Errorf("panic: %v", cause)
		}
	}()
	if err := p.landed.Sync(); err != nil {
		return err
	}
	for _, deliver := range p.deliveries {
		if err := deliver(); err != nil {
			return err
		}
	}
	p.used, p.deliveries = 0, p.deliveries[:0]
	return nil
}

// close returns once everything is delivered, or the run has failed.
func (c *readback) close() {
	c.send()
	c.wait()
	for _, p := range []*chunk{c.filling, c.sent} {
		if p.landed != nil {
			c.run.Fail(p.landed.Close())
		}
	}
}
