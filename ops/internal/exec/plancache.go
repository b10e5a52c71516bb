package exec

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/sluice/sluice/device"
)

// mostPlans is enough for every size of batch that a server is likely to step.
const mostPlans = 128

// A planCache holds the plans of one set of resources. Only one of them runs at a time, so they all lie
// in the same memory, and are dropped when that has to grow.
type planCache struct {
	memory Block
	bytes  int
	pinned pinnedRoom
	plans  []keyedPlan // the latest used last
}

type keyedPlan struct {
	owner uint64
	key   []byte
	*plan
}

func (c *planCache) find(owner uint64, key []byte) *plan {
	for i, p := range slices.Backward(c.plans) {
		if p.owner == owner && bytes.Equal(p.key, key) {
			c.plans = append(slices.Delete(c.plans, i, i+1), p)
			return p.plan
		}
	}
	return nil
}

func (c *planCache) add(r *Run, key []byte, list func(List)) *plan {
	describe := func(p *planner) *planner {
		if list(p); p.err == nil {
			p.finish(r.core)
		}
		r.Fail(p.err)
		return p
	}
	sizes := describe(newPlanner(sizingAddress, device.Pinned{}, planSizes{})).used
	if r.err != nil || !r.ok(c.fit(r.core, sizes.inputs+sizes.values, sizes.inputs+sizes.pinned)) {
		return nil
	}
	p := describe(newPlanner(c.memory.Ptr, c.pinned.Pinned, sizes)).plan
	p.workspace.Counters = r.counters
	if len(c.plans) == mostPlans {
		oldest := c.plans[0].plan
		r.Fail(c.drop(func(p keyedPlan) bool { return p.plan == oldest }))
	}
	if r.err == nil {
		c.plans = append(c.plans, keyedPlan{r.hints.Owner, slices.Clone(key), p})
	}
	return p
}

// fit grows the memory by half at least, so that a batch that creeps up does not drop the plans at
// every step.
func (c *planCache) fit(core *Core, onDevice, pinned int) (err error) {
	grown := func(n, held int) int { return max(n, held+held/2, device.Alignment) }
	if onDevice > c.bytes || c.bytes == 0 {
		n := grown(onDevice, c.bytes)
		if err := c.free(); err != nil {
			return err
		}
		if c.memory, err = dedicated(core.heap, n); err != nil {
			return err
		}
		c.bytes = n
	}
	if held := len(c.pinned.Bytes); pinned > held || held == 0 {
		return cmp.Or(c.drop(everyPlan), c.pinned.fit(grown(pinned, held)))
	}
	return nil
}

func everyPlan(keyedPlan) bool { return true }

func (c *planCache) drop(match func(keyedPlan) bool) (err error) {
	c.plans = slices.DeleteFunc(c.plans, func(p keyedPlan) bool {
		if !match(p) {
			return false
		}
		err = cmp.Or(err, p.close())
		return true
	})
	return err
}

// free drops the plans, and releases their memory on the device.
func (c *planCache) free() error {
	err := cmp.Or(c.drop(everyPlan), c.memory.Free())
	c.memory, c.bytes = Block{}, 0
	return err
}

// Forget drops the plans of an owner that will not run again. Any that another's run holds just now age
// out.
func (c *Core) Forget(owner uint64) error {
	return c.resources.each(func(r *resources) error {
		err := r.plans.drop(func(p keyedPlan) bool { return p.owner == owner })
		if len(r.plans.plans) == 0 {
			err = cmp.Or(err, r.plans.free())
		}
		return err
	})
}
