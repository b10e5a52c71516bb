package kernel

import "github.com/sluice/sluice/device"

// Pool gives each group of GroupSize consecutive positions one row: for each channel, the mean of its Values
// under the softmax of its Gates, to which Bias is added. That row is Out's at the group's last position, and
// the other rows of Out are zero.
//
// With Overlap, the inputs have two halves of Dim channels, and a group pools the first half of the group
// before it together with its own second half.
//
// A span's state has, from Offset on, (Halves, Dim) [Mean]: those of the group that is under way, and then any
// of the next. It means nothing at position zero.
type Pool struct {
	Batch                  Batch
	Values, Gates          device.Ptr // (any, Halves, Dim)
	Bias                   device.Ptr // (GroupSize, Halves, Dim)
	Out                    device.Ptr // (any, Dim)
	Offset, Dim, GroupSize int
	Overlap                bool
}

// A Mean is a softmax under way: the largest gate so far, Σ exp(gate − Peak), and the values so weighted.
// With a Total of zero it is empty.
type Mean struct{ Peak, Total, Sum float32 }

// Halves returns 2 with Overlap, and otherwise 1.
func (p *Pool) Halves() int {
	if p.Overlap {
		return 2
	}
	return 1
}

// CompressedAttention has one row for each position, and one for each complete group of positions, which all
// heads use both as key and as value. It appends the spans' rows to their pages. Each token then attends,
// with softmax(Scale·q·row), to the last Window positions, its own included, and to the groups that are
// complete there.
//
// From Offset on, a page of Batch holds (PageTokens, Dim) of CacheBytes. From GroupOffset on, a page of Grouped
// holds the rows of the groups that end in it, placed as a [Select] places their keys.
type CompressedAttention struct {
	// Selection has a GroupSize of zero if there are no groups, and a Best of zero if a token sees them all.
	Selection
	Batch   Batch
	Grouped device.Ptr // (Batch.Count) Span: the same, with other pages
	Q, Out  device.Ptr // (Tokens, Heads, Dim)
	KV      device.Ptr // (Tokens, Dim)
	Pooled  device.Ptr // (Tokens, Dim): a group's row is that of its last token
	Sinks   device.Ptr // (Heads), optional: as in an Attention

	Offset, GroupOffset        int // multiples of 16
	Tokens, Heads, Dim, Window int
	Scale                      float32
	Decode                     bool // and so each span has one row
}

// SeenGroups returns how many groups the token at a position sees.
func (a *CompressedAttention) SeenGroups(position int) int {
	if a.GroupSize == 0 {
		return 0
	}
	all, seen := a.Complete(position)
	if a.Best == 0 {
		return all
	}
	return seen
}

func (*Pool) op()                {}
func (*CompressedAttention) op() {}
