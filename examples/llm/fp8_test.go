package llm_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops"
)

func TestFP8LogitsMatchTransformersAtAnyBudget(t *testing.T) {
	const family = "qwen3_moe_fp8"
	want, path := reference.Expected(t, family), reference.Path(t, "models", family, "hf")
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		arithmetics(t, dev, true, func(t *testing.T, exact bool, opts ...ops.Option) {
			m := load(t, path, append(opts, resident)...)
			got := whole(t, m, want.Ints("ids"))
			mustMatch(t, got, want.Floats("logits"), m.Vocabulary(), family, exact)
			if !sameBits(whole(t, load(t, path, append(opts, oneSlot)...), want.Ints("ids")), got) {
				t.Error("one slot gives other bits")
			}
		})
	})
}

// lowTiles returns the FP8 reference with the same values in tiles half as high, which experts cannot keep apart.
func lowTiles(t *testing.T) string {
	m := variant.Hub(t, "qwen3_moe_fp8")
	m.Config["quantization_config"].(map[string]any)["weight_block_size"] = []int{64, 128}
	for name, x := range m.Tensors {
		if codes, ok := strings.CutSuffix(name, "_scale_inv"); ok {
			rows, lines := m.Tensors[codes].Shape[0]/64, slices.Collect(slices.Chunk(x.Data, 4*x.Shape[1]))
			x.Shape, x.Data = []int{rows, x.Shape[1]}, nil
			for row := range rows {
				x.Data = append(x.Data, lines[row/2]...)
			}
			m.Tensors[name] = x
		}
	}
	return m.Save()
}

func TestFP8AsItLiesGivesTheLogitsOfFP8ThatIsJoined(t *testing.T) {
	ids := reference.Expected(t, "qwen3_moe_fp8").Ints("ids")[:12]
	paths := map[moe.Type]string{moe.F8_APART: reference.Path(t, "models", "qwen3_moe_fp8", "hf"), moe.F8_BLOCK: lowTiles(t)}
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		logits := func(typ moe.Type, opts ...ops.Option) []float32 {
			rt, ckpt := start(t, paths[typ], append(opts, ops.Device(dev))...)
			if got := must(ckpt.Layer(0)).FFN.Down; got != typ {
				t.Fatalf("the experts are %v, want %v", got, typ)
			}
			m := must(llm.Load(rt, ckpt, llm.Options{}))
			return append(whole(t, m, ids), stepwise(t, sequence(t, m), ids)...)
		}
		want := logits(moe.F8_BLOCK, resident)
		for name, opts := range map[string][]ops.Option{
			"all": {resident}, "one,ring": {oneSlot, ops.HostMemory(0)}, "two,shared": {ops.ExpertShare(0.7), ops.ShareMisses()},
		} {
			if got := logits(moe.F8_APART, opts...); !sameBits(got, want) {
				t.Errorf("%s: the logits differ by %.3g", name, reference.Error(got, want))
			}
		}
	})
}
