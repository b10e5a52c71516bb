package exec

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// reuseDistance returns how many operations a plan leaves between the last use of n bytes and their next.
// A backend cannot fuse operations if one overwrites what another reads, but large values gain nothing
// from that.
func reuseDistance(n int) int {
	if n > 2<<20 {
		return 2
	}
	return 32
}

// A place is a range of a plan's memory.
type place struct{ offset, bytes int }

// A planner is the [List] that makes a [plan]. It lays the plan's memory out from given addresses, so a
// graph is listed twice: once to learn how much memory that takes, and once in that memory.
type planner struct {
	*plan
	err error

	// The device's memory has the inputs, and then all else. The pinned memory starts with their twin.
	values device.Ptr
	pinned device.Pinned
	used   planSizes

	released map[int][]released // by size, oldest first
	scratch  []place            // of the present op
}

type planSizes struct{ inputs, values, pinned int }

type released struct {
	offset int
	after  int // so many operations
}

func newPlanner(memory device.Ptr, pinned device.Pinned, sizes planSizes) *planner {
	p := &planner{plan: new(plan), values: memory.Add(sizes.inputs), released: map[int][]released{}}
	if pinned.Bytes != nil {
		p.uploads, p.uploadsTo = cut(pinned, 0, sizes.inputs), memory
		p.pinned = cut(pinned, sizes.inputs, sizes.pinned)
	}
	return p
}

func (p *planner) Err() error { return p.err }

func (p *planner) Fail(err error) {
	if p.err == nil {
		p.err = err
	}
}

func (p *planner) Push(op kernel.Op) { p.ops = append(p.ops, op) }

// take reuses only places of the very size, since one layer's values are much like the next one's.
func (p *planner) take(n int) place {
	n = aligned(n)
	if free := p.released[n]; len(free) > 0 && len(p.ops)-free[0].after > reuseDistance(n) {
		p.released[n] = free[1:]
		return place{free[0].offset, n}
	}
	p.used.values += n
	return place{p.used.values - n, n}
}

func (p *planner) release(at place) {
	if at.offset >= 0 { // an input is written before the first operation, so its place is its own
		p.released[at.bytes] = append(p.released[at.bytes], released{at.offset, len(p.ops)})
	}
}

func (p *planner) Alloc(n int) *Buffer {
	if n == 0 {
		return nil
	}
	return (&Buffer{planner: p, place: p.take(n)}).Retain()
}

func (p *planner) Ptr(b *Buffer) device.Ptr {
	if b == nil {
		return 0
	}
	return p.values.Add(b.place.offset)
}

func (p *planner) Hold(b *Buffer) device.Ptr { return p.Ptr(b.Retain()) }

// Input lays inputs out backwards from the start of the values, so that one copy brings them all.
func (p *planner) Input(n int, get func(*Run, device.Ptr) []byte) *Buffer {
	if n == 0 {
		return nil
	}
	p.used.inputs += aligned(n)
	b := &Buffer{planner: p, place: place{-p.used.inputs, n}}
	if p.uploads.Bytes != nil {
		p.inputs = append(p.inputs, input{cut(p.uploads, len(p.uploads.Bytes)-p.used.inputs, n).Bytes, p.Ptr(b), get})
	}
	return b.Retain()
}

func (p *planner) input(n int, fill func(*Run, []byte)) device.Ptr {
	data := make([]byte, n)
	return p.Ptr(p.Input(n, func(r *Run, _ device.Ptr) []byte {
		fill(r, data)
		return data
	}))
}

func (p *planner) Output(b *Buffer, n int, room func() []byte) {
	out := output{room: room}
	if n > 0 {
		out.at, out.staged = p.Hold(b), p.pin(n)
	}
	p.outputs = append(p.outputs, out)
}

// pin returns n bytes of pinned memory, or while there is none yet, only an address.
func (p *planner) pin(n int) device.Pinned {
	at := p.used.pinned
	if p.used.pinned += aligned(n); p.pinned.Bytes == nil {
		return device.Pinned{Ptr: sizingAddress}
	}
	return cut(p.pinned, at, n)
}

func (p *planner) floats(n int) device.Ptr {
	at := p.take(4 * n)
	p.scratch = append(p.scratch, at)
	return p.values.Add(at.offset)
}

func (p *planner) Settle() {
	for _, at := range p.scratch {
		p.release(at)
	}
	p.scratch = p.scratch[:0]
}

func (p *planner) stageIDs(routed *pass) {
	if mem := p.pin(routed.pinnedBytes()); mem.Bytes != nil {
		routed.usePinned(mem)
	}
}

func (p *planner) await(routed *pass) {
	p.passes = append(p.passes, plannedPass{routed, len(p.ops), p.floats(routed.pairCount())})
}

// finish adds the memory that the launches need.
func (p *planner) finish(c *Core) {
	scratch, shared := c.backend.Scratch(p.ops), 0
	p.decodes = c.cfg.Recorder == nil
	for _, routed := range p.passes {
		p.decodes = p.decodes && routed.rows.Prompt() == 0 && routed.pairCount() <= kernel.MaxCachedPairs
		shared = max(shared, 4*routed.pairCount()*routed.layer.Hidden)
	}
	if p.decodes {
		for _, routed := range p.passes {
			op := routed.cached(0)
			op.Misses.Log = sizingAddress
			scratch = max(scratch, c.backend.Scratch([]kernel.Op{op}))
		}
		if c.sharer != nil {
			p.mailbox = mailbox{x: p.pin(shared), results: p.pin(shared), flags: p.pin(4 * (1 + len(p.passes)))}
		}
	}
	p.workspace.Scratch = p.values.Add(p.used.values)
	p.used.values += aligned(scratch)
}

// sizingAddress stands for memory that has yet to be allocated.
const sizingAddress device.Ptr = 1 << 56
