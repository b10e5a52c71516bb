package memory

import (
	"os"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

const (
	partAlignment = 16
	// These limits keep every sum of sizes far from overflow, and the cache's tables in memory.
	maxExpertBytes = 1 << 38
	maxExperts     = 1 << 24
)

// A Source supplies the bytes of one layer's experts.
type Source interface {
	// ReadPart fills dst with the bytes of one part of an expert, from offset on, or returns an
	// error. It is called from many goroutines at once, and must not keep dst.
	ReadPart(expert, part int, offset int, dst []byte) error
}

// A Layer is a set of experts of one size, as the cache sees it: bytes only.
type Layer struct {
	Experts int
	Slot    SlotLayout
	Source  Source
	// Extent optionally says where a part lies whole, so that it can be pinned in place or read
	// with O_DIRECT. A nil file means that only ReadPart will do. Files stay the caller's, and must
	// stay open until the arena is freed. A layer with a Version has no use for extents.
	Extent func(expert, part int) (*os.File, int64)
	// Version optionally returns a number that changes whenever the expert's bytes do.
	Version func(expert int) uint64
}

// A SlotLayout places the parts of an expert, such as its matrices, within a slot.
type SlotLayout struct {
	parts []slotPart
	size  int
	bytes int // size without the padding
}

type slotPart struct{ offset, size int }

// NewSlotLayout lays out parts of the given sizes in bytes, in order. A part may be empty.
func NewSlotLayout(partSizes ...int) SlotLayout {
	var l SlotLayout
	for _, size := range partSizes {
		l.parts = append(l.parts, slotPart{l.size, size})
		l.size = padTo(l.size+size, partAlignment)
		l.bytes += size
	}
	l.size = padTo(l.size, device.Alignment)
	return l
}

// Offset returns where a part starts within a slot, a multiple of 16.
func (l SlotLayout) Offset(part int) int { return l.parts[part].offset }

// Size returns the bytes that an expert takes in an arena, padding included: a multiple of 256, as
// every slot's address is.
func (l SlotLayout) Size() int { return l.size }

func padTo(n, unit int) int { return (n + unit - 1) / unit * unit }

func checkLayers(layers []Layer) error {
	total := 0
	for i, l := range layers {
		if err := l.check(); err != nil {
			return errors.Wrapf(err, "layer %d", i)
		}
		total += l.Experts
	}
	if total == 0 || total > maxExperts {
		return errors.Errorf("an arena serves 1 to %d experts, and these layers have %d", maxExperts, total)
	}
	return nil
}

func (l Layer) check() error {
	if l.Experts == 0 {
		return nil
	}
	if l.Experts < 0 || l.Experts > maxExperts {
		return errors.Errorf("%d experts, where 0 to %d are allowed", l.Experts, maxExperts)
	}
	for i, part := range l.Slot.parts {
		if part.size < 0 || part.size > maxExpertBytes {
			return errors.Errorf("part %d has %d bytes, where 0 to %d are allowed", i, part.size, maxExpertBytes)
		}
	}
	if l.Slot.size == 0 || l.Slot.size > maxExpertBytes {
		return errors.Errorf("an expert has %d bytes, where 1 to %d are allowed", l.Slot.size, maxExpertBytes)
	}
	return nil
}

// versions appends the present version of each expert to dst.
func (l *Layer) versions(dst []uint64, experts []int) (_ []uint64, err error) {
	defer sourcePanic(&err)
	for _, e := range experts {
		var v uint64
		if l.Version != nil {
			v = l.Version(e)
		}
		dst = append(dst, v)
	}
	return dst, nil
}

// extent returns where a part lies, or a nil file. Bytes that change are never taken from behind
// their source's back.
func (l *Layer) extent(expert, part int) (*os.File, int64) {
	if l.Extent == nil || l.Version != nil {
		return nil, 0
	}
	return l.Extent(expert, part)
}

// sourcePanic is deferred around a layer's callbacks, and turns their panic into an error.
func sourcePanic(err *error) {
	if r := recover(); r != nil {
		*err = errors.Errorf("the source panicked: %v", r)
	}
}
