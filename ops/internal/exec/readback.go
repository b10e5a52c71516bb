package exec

import (
	"math/bits"

	"github.com/sluice/sluice/device"
)

// chunkValues is the usual limit on one of a readback's chunks: 8 MiB.
const chunkValues = 2 << 20

// A readback brings a stream of values from the device to the host without stopping the run. Its two
// chunks take turns: copies fill one while a goroutine unpacks the other. Deliveries keep their
// order.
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

// readback returns the queue's readback, made fit for about total values, of which whole must go in one chunk.
// All is delivered by the end of the run.
func (q *Queue) readback(total, whole int) *readback {
	// Powers of two keep the memory from growing a little at each step.
	capacity := 1 << bits.Len(uint(max(min(total, chunkValues), whole, 1)-1))
	if q.back == nil || q.back.capacity < capacity {
		q.closeReadback()
		q.back = newReadback(q, capacity)
	}
	return q.back
}

func (q *Queue) closeReadback() {
	if q.back != nil {
		q.back.close()
		q.back = nil
	}
}

func newReadback(r *Queue, capacity int) *readback {
	c := &readback{run: r, capacity: capacity, filling: &chunk{}, sent: &chunk{}}
	if r.err == nil {
		r.Fail(r.returns.fit(2 * 4 * capacity))
	}
	for i, p := range []*chunk{c.filling, c.sent} {
		if r.err != nil {
			break
		}
		p.memory = cut(r.returns.Pinned, 4*i*capacity, 4*capacity)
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
	go func() { unpacked <- guarded(p.unpack) }()
	c.filling, c.sent, c.unpacked = c.sent, p, unpacked
}

func (c *readback) wait() {
	if c.unpacked != nil {
		c.run.Fail(<-c.unpacked)
		c.unpacked = nil
	}
}

func (p *chunk) unpack() error {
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
