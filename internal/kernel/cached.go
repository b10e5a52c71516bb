package kernel

import (
	"time"

	"github.com/sluice/sluice/device"
)

// CachedExperts is [Experts] for tokens that are being decoded, with the same bits, where the device
// finds the experts itself. So the host need not see a layer's routing before the next layer runs.
type CachedExperts struct {
	FFN          *FFN
	IDs          device.Ptr // (Tokens, TopK) int32
	Slots        device.Ptr // for each expert, the device.Ptr of its slot, or zero
	X            device.Ptr // (Tokens, Up.Cols)
	Out          device.Ptr // (Tokens·TopK, Down.Rows)
	Tokens, TopK int
	Exact        bool
	Misses       Misses // zero if every expert has a slot
}

// Misses says what becomes of the experts that have no slot. They are taken in the order in which
// pairs first choose them, but with a HostShare, those that were used in a later step come first. The
// first ones are gathered: each takes the next victim, and is copied there from the host. The others, as
// many as the split says, are left to the host's CPU.
type Misses struct {
	Sources device.Ptr // (experts, Pieces) Source
	Pieces  int
	Victims device.Ptr // a VictimList, and then its Victims
	// Log is pinned memory that the host polls, so each entry is stored once and never read.
	Log  device.Ptr // (Tokens, TopK) Entry
	Host HostShare  // zero if the CPU takes none
}

// A Source is a piece of an expert in pinned memory. One of no bytes is padding.
type Source struct {
	From          device.Ptr
	Offset, Bytes uint32 // in the slot
}

// A VictimList heads the slots that misses may take. They are taken in turn from Next on, and round
// again, passing over those that hold an expert of the same operation. So Count victims are enough
// for an operation whose pairs choose that many experts.
type VictimList struct{ Count, Next int32 }

// A Victim is a slot. Whoever takes it clears the entry of Slots that Owner points to, if any, and
// points Owner to its own.
type Victim struct{ Slot, Owner device.Ptr }

// An Entry says which expert a pair chose, and where that was found. It is never negative.
type Entry int32

// The places of an Entry that are no victim's index.
const (
	Hit    = -2
	OnHost = -1
)

// NewEntry returns the entry of an expert that was a [Hit], is [OnHost], or took the victim of that
// index.
func NewEntry(expert, place int) Entry { return Entry((place-Hit)*MaxExperts + expert) }

// Expert returns the expert of the entry.
func (e Entry) Expert() int { return int(e) % MaxExperts }

// Place returns the place of the entry.
func (e Entry) Place() int { return int(e)/MaxExperts + Hit }

// HostShare is how an operation hands misses to the host's CPU. It copies their tokens, at least, to X before it
// stores the log. The host writes their results to Out, and then makes Done nonzero.
//
// The operation waits for that no longer than [HostDeadline]. Then it sets Late here and in the split,
// and leaves those pairs' results undefined.
type HostShare struct {
	Split      device.Ptr // a Split
	Used       device.Ptr // for each expert, a uint32 that the operation sets to the split's Step if it is chosen
	X, Out     device.Ptr // pinned, and shaped as the operation's
	Done, Late device.Ptr // pinned int32
}

// HostDeadline keeps a kernel from waiting for ever on a host that has stalled or died.
const HostDeadline = 50 * time.Millisecond

// A Split divides misses between the link and the CPU. With m misses, an operation adds Gathered[m],
// or for larger m the last in proportion, to Credit. It then gathers a miss for each whole SplitUnit,
// and keeps the remainder. Once Late is set, it gathers them all.
type Split struct {
	Credit, Late int32
	Step         uint32
	Gathered     [SplitMisses + 1]int32 // at most m·SplitUnit
}

// The dimensions of a Split.
const (
	SplitUnit   = 64
	SplitMisses = 9
)

func (*CachedExperts) op() {}
