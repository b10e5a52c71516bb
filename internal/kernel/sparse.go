package kernel

import "github.com/sluice/sluice/device"

// A Selection is the positions that each token of a sparse [Attention] sees. Positions form consecutive
// groups. A token sees up to Best of the groups that are complete at its own position, and all that follows
// the last complete one.
type Selection struct {
	Groups          device.Ptr // (Tokens, Best) int32, ascending; what is left of a row is never touched
	GroupSize, Best int
}

// Complete returns how many groups are complete at a position, and how many of them it sees.
func (s Selection) Complete(position int) (all, seen int) {
	all = (position + 1) / s.GroupSize
	return all, min(all, s.Best)
}

// Select writes a Selection. A group's key is the K of its last token, which is appended to the span's
// pages, and its score for a token is Σₕ Weights[t,h]·max(Q[t,h]·key, 0). Ties go to the earlier group,
// and NaN ranks last.
//
// From Offset on, a page holds the float32 keys of the groups that end in it, that of position p in row
// p mod PageTokens / GroupSize.
type Select struct {
	Selection
	Batch                      Batch
	Q                          device.Ptr // (Tokens, Heads, Dim)
	K                          device.Ptr // (Tokens, Dim)
	Weights                    device.Ptr // (Tokens, Heads), optional: ones
	Tokens, Offset, Heads, Dim int
}

// PageRows returns how many keys a page has room for.
func (s *Select) PageRows() int { return (PageTokens + s.GroupSize - 1) / s.GroupSize }

// Limits on sparse attention.
const (
	MaxSparseDim   = 256 // of a head, in the Attention and in the Select
	MaxSelectHeads = 64
)

func (*Select) op() {}
