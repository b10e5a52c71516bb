package exec

import (
	"math"

	"github.com/dustin/go-humanize"
	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/sys/sysmem"
	"github.com/sluice/sluice/moe"
)

// A Budget says how much memory experts may have. The zero Budget is automatic.
type Budget struct {
	Set   bool
	Bytes int
	Share float64 // of all expert bytes, in addition
}

func (b Budget) of(total int) int {
	return min(b.Bytes+int(math.Round(b.Share*float64(total))), total)
}

// A Plan divides memory among the tiers.
type Plan struct {
	ExpertBytes int // all routed experts, as they lie in slots
	SlotBytes   int // the largest one
	ArenaBytes  int
	HostBytes   int
}

const (
	promptTokens = 4096     // the length of input that automatic budgets leave scratch memory for
	leastScratch = 64 << 20 // and what they leave for it in any case
)

// demand sums up what a set of layers asks for.
type demand struct {
	total, slot int
	pairBytes   int // the most that one token's expert results take
}

func (d *demand) add(experts, slot, topK, hidden int) {
	d.total += experts * slot
	d.slot = max(d.slot, slot)
	d.pairBytes = max(d.pairBytes, 4*topK*hidden)
}

// Plan returns what the budgets would come to for valid layers, after loading dense more bytes.
func (c *Core) Plan(layers []moe.Layer, dense int) (Plan, error) {
	if err := c.enter(); err != nil {
		return Plan{}, err
	}
	defer c.active.Done()
	var d demand
	for _, l := range layers {
		if l.Experts > 0 {
			d.add(l.Experts, slotLayout(l.FFN, l.Hidden).Size(), l.Router.TopK, l.Hidden)
		}
	}
	return c.plan(d, dense+int(c.experts.reserved.Load()))
}

// Reserve makes automatic budgets leave n more bytes of the device free.
func (c *Core) Reserve(n int) { c.experts.reserved.Add(int64(n)) }

// ReserveScratch makes automatic budgets leave n bytes of scratch memory, however small the device.
func (c *Core) ReserveScratch(n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.experts.scratch.Store(max(c.experts.scratch.Load(), int64(n)))
}

func (c *Core) plan(d demand, reserved int) (Plan, error) {
	p := Plan{ExpertBytes: d.total, SlotBytes: d.slot}
	var err error
	if p.ArenaBytes, err = c.arenaBytes(d, reserved); err != nil {
		return p, err
	}
	p.HostBytes, err = c.hostBytes(d, p.ArenaBytes)
	return p, err
}

func (c *Core) hostBytes(d demand, arena int) (int, error) {
	switch {
	case c.info.Integrated || arena == d.total: // nothing would ever come from the host tier
		return 0, nil
	case c.cfg.Host.Set:
		return c.cfg.Host.of(d.total), nil
	}
	return automaticHostBytes(d.total)
}

func (c *Core) arenaBytes(d demand, reserved int) (int, error) {
	if c.cfg.Experts.Set || d.total == 0 {
		return max(c.cfg.Experts.of(d.total), d.slot), nil
	}
	free, _, err := c.dev.Memory()
	if err != nil {
		return 0, err
	}
	// A prompt's peak is about three times its expert results. A small device gives that up for slots,
	// unless it has been promised.
	scratch := leastScratch + max(min(3*promptTokens*d.pairBytes, free/3), int(c.experts.scratch.Load()))
	if need := d.slot + reserved + scratch; need > free {
		return 0, errors.Wrapf(device.ErrOutOfMemory,
			"%s has %s free, but %s are needed: %s for one expert, %s reserved and %s of scratch", c.info.Name,
			size(free), size(need), size(d.slot), size(reserved), size(scratch))
	}
	room := free - reserved - scratch
	switch { // the rest of the machine may live in the same memory
	case c.info.Integrated && c.info.Kind == device.CPU:
		room -= room / 4
	case c.info.Integrated:
		room = min(room, pinnable(free))
	}
	return min(max(room, d.slot), d.total), nil
}

// pinnable is how much of the free RAM an automatic budget may pin. The system can neither swap that
// nor take it back, whatever else the machine needs.
func pinnable(free int) int { return free / 2 }

func automaticHostBytes(total int) (int, error) {
	available, _, err := sysmem.Available()
	return min(total, pinnable(available)), err
}

func size(n int) string { return humanize.IBytes(uint64(n)) }
