package ops

import (
	"cmp"
	"math"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
	"github.com/sluice/sluice/ops/internal/kv"
)

// Groups are what a [CompressedAttention] sees of the past beyond its window: one row for each Size consecutive
// positions. The zero value is none.
type Groups struct {
	Size int
	Rows *gorgonia.Node // (tokens, HeadDim): a group's row is that at its last position, as [Pool] gives it
	// Index is optional, and has the same GroupSize. A token then sees only the groups that it chooses.
	Index *Index
}

// CompressedAttention is DeepSeek-V4's. All heads of q share one row of rows for each token, which is both key
// and value. A token attends to its window, which must be positive, and to the groups that are complete at its
// position.
func CompressedAttention(q, rows *gorgonia.Node, groups Groups, seq Sequences, cfg AttentionConfig) (*gorgonia.Node, error) {
	attention, choice, err := groups.kernels(q, rows, seq, cfg)
	if err != nil {
		return nil, errors.Wrap(err, "CompressedAttention")
	}
	rt, inputs := seq.runtime(), gorgonia.Nodes{q, rows}
	o := &op{name: "CompressedAttention", rt: rt, sequences: seq, settings: digest(attention)}
	o.store = kv.Store{PageBytes: rt.KVBytes(1, cfg.HeadDim/2), Window: cfg.Window}
	groupBytes := rt.GroupBytes(1, cfg.HeadDim, groups.Size)
	if groups.Size > 0 {
		inputs, o.second.PageBytes = append(inputs, groups.Rows), groupBytes
	}
	if groups.Index != nil {
		inputs = append(inputs, groups.Index.nodes()...)
		o.second.PageBytes += IndexBytes(1, choice.Dim, groups.Size)
	}
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		err := cmp.Or(checkWidth("q", in[0], attention.Heads*cfg.HeadDim), checkBeside("rows", in[1], in[0], cfg.HeadDim))
		if err == nil && len(in) > 2 {
			err = checkBeside("the groups' rows", in[2], in[0], cfg.HeadDim)
		}
		if err == nil && len(in) > 3 {
			err = checkIndex(in[3:], in[0], choice)
		}
		return in[0], err
	}
	o.forward = func(l exec.List, in []value, out value) {
		step, place := o.join(l, out)
		second := o.machine.schedule.steppers.find(seq).seconds[o]
		a, choice := attention, choice
		var chosen value
		if choice.Best > 0 {
			a.Best = min(choice.Best, step.Recurrent().Length/a.GroupSize+1) // no token has more to choose from
			chosen = newValue(l, tensor.Shape{out.tokens(), a.Best})
			defer chosen.release()
			a.Groups = l.Ptr(chosen.buf)
			choice = withIndex(l, choice, in[3:])
			choice.Selection, choice.Offset = a.Selection, second.Offset+groupBytes
		}
		a.Q, a.KV, a.Out = l.Ptr(in[0].buf), l.Ptr(in[1].buf), l.Ptr(out.buf)
		if a.Tokens, a.Offset, a.GroupOffset = out.tokens(), place.Offset, second.Offset; a.GroupSize > 0 {
			a.Pooled = l.Ptr(in[2].buf)
		}
		push := func(recent, grouped kernel.Batch, decode bool) {
			if recent.Count == 0 {
				return
			}
			if choice := choice; choice.Best > 0 {
				choice.Batch = grouped
				l.Push(&choice)
			}
			a := a
			a.Batch, a.Grouped, a.Decode = recent, grouped.Spans, decode
			l.Push(&a)
		}
		decoded, prompts := step.Paged(place)
		decodedGroups, promptGroups := step.Paged(second)
		push(decoded, decodedGroups, true)
		push(prompts, promptGroups, false)
	}
	return applyToFloats(o, inputs...)
}

// kernels checks the arguments of CompressedAttention, and returns its kernels with all that is the same at each run.
func (g Groups) kernels(q, rows *gorgonia.Node, seq Sequences, cfg AttentionConfig) (a kernel.CompressedAttention, s kernel.Select, err error) {
	if _, packed := seq.(*Packing); packed {
		return a, s, errors.New("the sequences are a Packing, which has no room for groups")
	}
	if err := cmp.Or(checkSequence(seq, q, rows), checkHead(cfg.HeadDim, kernel.MaxHeadDim)); err != nil {
		return a, s, err
	}
	switch {
	case cfg.Window < 1 || cfg.Window > math.MaxInt32:
		return a, s, errors.Errorf("the window is %d, but must be from 1 to %d", cfg.Window, math.MaxInt32)
	case cfg.SoftCap != 0:
		return a, s, errors.New("it cannot cap its logits")
	case g.Size < 0 || g.Size > maxSeen || (g.Size == 0) != (g.Rows == nil):
		return a, s, errors.Errorf("groups need both rows and a size from 1 to %d, not %d", maxSeen, g.Size)
	case g.Index != nil && g.Index.GroupSize != g.Size:
		return a, s, errors.Errorf("the index has groups of %d, not of %d", g.Index.GroupSize, g.Size)
	case g.Index != nil:
		s, err = g.Index.kernel(seq)
		err = cmp.Or(err, checkSequence(seq, g.Rows))
	case g.Size > 0:
		err = checkSequence(seq, g.Rows)
	}
	plain, sinksErr := cfg.kernel(q, rows, seq.runtime())
	a = kernel.CompressedAttention{Heads: plain.Heads, Dim: cfg.HeadDim, Window: cfg.Window, Scale: plain.Scale, Sinks: plain.Sinks}
	a.GroupSize = g.Size
	return a, s, cmp.Or(err, sinksErr, checkRuns("q", q.Shape(), cfg.HeadDim))
}

// GroupBytes returns the device memory that the [Groups] of a [CompressedAttention] take for a sequence of that
// many tokens, beyond their [IndexBytes]. Its window takes the [Runtime.KVBytes] of half a head.
func (rt *Runtime) GroupBytes(tokens, headDim, groupSize int) int {
	if groupSize < 1 {
		return 0
	}
	return IndexBytes(tokens, headDim, groupSize) / 4 * kernel.CacheBytes(rt.Info().Kind)
}
