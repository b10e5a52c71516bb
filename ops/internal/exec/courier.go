package exec

import (
	"math/bits"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// parcelValues is the usual limit on one of a courier's parcels: 8 MiB.
const parcelValues = 2 << 20

// A courier brings a stream of values from the device to the host without stopping the run. Its two
// parcels take turns: copies fill one while a goroutine unpacks the other. Deliveries keep their
// order.
//
// It holds the run's staging memory, so nothing else may stage until it is closed.
type courier struct {
	run      *Run
	capacity int // of a parcel, in values
	filling  *parcel
	sent     *parcel
	unpacked chan error // nil unless sent is being unpacked
}

type parcel struct {
	memory     device.Pinned
	used       int // values
	landed     device.Event
	deliveries []func() error
}

// newCourier returns a courier for about total values, of which whole must fit in one parcel.
func (r *Run) newCourier(total, whole int) *courier {
	// Powers of two keep the staging memory from growing a little at each step.
	capacity := 1 << bits.Len(uint(max(min(total, parcelValues), whole, 1)-1))
	c := &courier{run: r, capacity: capacity, filling: &parcel{}, sent: &parcel{}}
	staged := r.stage(2 * 4 * capacity)
	for i, p := range []*parcel{c.filling, c.sent} {
		if r.err != nil {
			break
		}
		p.memory = device.Pinned{Bytes: staged.Bytes[4*i*capacity:][:4*capacity], Ptr: staged.Ptr.Add(4 * i * capacity)}
		if event, err := r.core.dev.NewEvent(); r.ok(err) {
			p.landed = event
		}
	}
	return c
}

// makeRoom sends the current parcel off, unless n more values fit in it.
func (c *courier) makeRoom(n int) {
	if c.filling.used+n > c.capacity {
		c.send()
	}
}

// fetch queues a copy of n values, for which there must be room, and returns where they will be.
func (c *courier) fetch(src device.Ptr, n int) []float32 {
	if c.run.err != nil {
		return nil
	}
	p, at := c.filling, c.filling.used
	p.used += n
	c.run.Copy(p.memory.Ptr.Add(4*at), src, 4*n)
	return Values[float32](p.memory.Bytes)[at:p.used:p.used]
}

// onArrival has deliver called, on another goroutine, once all that was fetched so far has landed.
func (c *courier) onArrival(deliver func() error) {
	c.filling.deliveries = append(c.filling.deliveries, deliver)
}

func (c *courier) send() {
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

func (c *courier) wait() {
	if c.unpacked != nil {
		c.run.Fail(<-c.unpacked)
		c.unpacked = nil
	}
}

func (p *parcel) unpack() (err error) {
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
func (c *courier) close() {
	c.send()
	c.wait()
	for _, p := range []*parcel{c.filling, c.sent} {
		if p.landed != nil {
			c.run.Fail(p.landed.Close())
		}
	}
}
