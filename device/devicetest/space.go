package devicetest

import (
	"slices"
	"sort"
	"sync"
	"sync/atomic"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
	"github.com/sluice/sluice/internal/sys/mmap"
)

const (
	forbiddenSize = 1 << 40
	gap           = 64 << 10 // between regions, so that overrunning one does not land in the next
	overread      = 16       // kernels load whole vectors of this many bytes
)

// forbidden is address space with no memory behind it, from which all discrete devices take their
// addresses. They go round it in turn, so a freed address stays invalid for a long time.
var (
	forbidden     = sync.OnceValues(func() ([]byte, error) { return mmap.Reserve(forbiddenSize) })
	forbiddenUsed atomic.Int64
)

// A region is a range of a discrete device's addresses, and the inner device's address for it.
type region struct {
	class          contract.Class
	start, backing device.Ptr
	size           int
}

type regions []region // sorted by start

// upTo returns how many regions start at or below p.
func (rs regions) upTo(p device.Ptr) int {
	return sort.Search(len(rs), func(i int) bool { return rs[i].start > p })
}

// An addressSpace is the live regions of one device. They are copied on write, so that kernels
// translate addresses without a lock.
type addressSpace struct {
	mu   sync.Mutex
	live atomic.Pointer[regions]
}

func (a *addressSpace) regions() regions {
	if rs := a.live.Load(); rs != nil {
		return *rs
	}
	return nil
}

// hide adds r at an address that the host cannot touch.
func (a *addressSpace) hide(r region) (device.Ptr, error) {
	reserved, err := forbidden()
	if err != nil {
		return 0, errors.Wrap(err, "reserving addresses for a discrete device")
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	rs, span := a.regions(), roundUp(r.size, device.Alignment)+gap
	for tried := 0; tried < forbiddenSize; tried += span {
		offset := (int(forbiddenUsed.Add(int64(span))) - span) % forbiddenSize
		r.start = contract.Address(reserved).Add(offset)
		i := rs.upTo(r.start.Add(span - 1))
		if offset+span <= forbiddenSize && (i == 0 || rs[i-1].start.Add(rs[i-1].size) <= r.start) {
			a.insert(r)
			return r.start, nil
		}
	}
	return 0, errors.Wrapf(device.ErrOutOfMemory, "no addresses left for %d bytes", r.size)
}

// expose adds r at the address it has.
func (a *addressSpace) expose(r region) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.insert(r)
}

func (a *addressSpace) insert(r region) {
	rs := a.regions()
	rs = slices.Insert(slices.Clone(rs), rs.upTo(r.start), r)
	a.live.Store(&rs)
}

// remove drops the region that starts at p, if release succeeds on its backing.
func (a *addressSpace) remove(class contract.Class, p device.Ptr, release func(backing device.Ptr) error) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	rs := a.regions()
	i := rs.upTo(p) - 1
	if i < 0 || rs[i].start != p || rs[i].class != class {
		return errors.Errorf("cannot release %#x: no live %s starts there", p, class)
	}
	if err := release(rs[i].backing); err != nil {
		return err
	}
	rs = slices.Delete(slices.Clone(rs), i, i+1)
	a.live.Store(&rs)
	return nil
}

type access int

const (
	inKernel access = iota
	copyFrom
	copyTo
)

// translate returns the inner device's address for the n bytes at p.
func (a *addressSpace) translate(p device.Ptr, n int, how access) (device.Ptr, error) {
	rs := a.regions()
	i := rs.upTo(p) - 1
	if i < 0 || p >= rs[i].start.Add(roundUp(rs[i].size+1, device.Alignment)) {
		return 0, errors.Errorf("%d bytes at %#x are in no live allocation: use after free, or a stray address", n, p)
	}
	r := &rs[i]
	offset, limit := int(p-r.start), r.size
	if how == inKernel {
		limit = roundUp(limit, overread)
	}
	switch {
	case n < 0 || n > limit-offset:
		return 0, errors.Errorf("%d bytes at offset %d are out of bounds of the %s of %d bytes at %#x", n, offset, r.class, r.size, r.start)
	case how == copyTo && r.class == contract.Registered:
		return 0, errors.Errorf("the %s at %#x is read-only", r.class, r.start)
	}
	return r.backing.Add(offset), nil
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
