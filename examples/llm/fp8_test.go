package llm_test

import (
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/internal/testing/reference"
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
