package cpu

import (
	"fmt"
	"slices"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/sys/team"
)

// teamHost runs a rig's tasks on real threads.
type teamHost struct {
	*team.Job
	rig *rig
}

func (h teamHost) Bytes(p device.Ptr, n int) []byte { return h.rig.Bytes(p, n) }

func (r *rig) diverted(workers int) *Diverted {
	t := team.New(workers, 0)
	r.Cleanup(t.Close)
	return NewDiverted(teamHost{t.NewJob(false), r}, workers)
}

// apart moves each group's slot into an FFN of its own.
func apart(op *kernel.Experts) (ffns []kernel.FFN) {
	for i, g := range op.Groups {
		ffn := *op.FFN
		for _, p := range []*kernel.Projection{&ffn.Gate, &ffn.Up, &ffn.Down} {
			p.Offset, p.BiasOffset, p.ScalesOffset = p.Offset+int(g.Slot), p.BiasOffset+int(g.Slot), p.ScalesOffset+int(g.Slot)
		}
		ffns, op.Groups[i].Slot = append(ffns, ffn), 0
	}
	return ffns
}

func TestDivertedExpertsHaveTheBitsOfAnyOthers(t *testing.T) {
	types := [][3]quant.Type{{quant.Q4_K, quant.Q6_K, quant.Q8_0}, scalesApart}
	for i, counts := range [][]int{{2}, {1, 2, 5}, {1, 1, 1, 3}, {2}, {1, batchTokens + 1, stagedTokens}} {
		r := newRig(t, available()[0], 3)
		c := r.expertsCase(types[i%2], kernel.SiLU, true, counts...)
		r.run(&c.op)
		want, ffns := wide(c.out), apart(&c.op)
		for _, workers := range []int{1, 5} {
			copy(c.out, blank(len(c.out)))
			d := r.diverted(workers)
			d.Run(&c.op, ffns, slices.Repeat([]byte{0xff}, d.Scratch(&c.op)))
			r.expect(fmt.Sprint(types[i%2], counts, " on ", workers, " workers"), c.out, want, 0)
		}
	}
}

func TestAPanicInADivertedGateLeavesNoWorkerWaiting(t *testing.T) {
	r := newRig(t, available()[0], 3)
	c := r.expertsCase([3]quant.Type{quant.Q8_0, quant.Q8_0, quant.Q8_0}, kernel.SiLU, true, 8, 8)
	ffns, d := apart(&c.op), r.diverted(32)
	ffns[1].Gate.Offset = 1 << 50 // in no array
	for range 50 {
		func() {
			defer func() {
				if recover() == nil {
					t.Error("reading weights that do not exist did not panic")
				}
			}()
			d.Run(&c.op, ffns, make([]byte, d.Scratch(&c.op)))
		}()
	}
}
