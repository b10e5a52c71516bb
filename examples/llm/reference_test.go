package llm_test

import (
	"encoding/json"
	"os"
	"slices"
	"strconv"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/ops"
)

// eachReference runs test for each family, format, device and arithmetic, at 100% and at one slot.
func eachReference(t *testing.T, families []string, test func(t *testing.T, family, path string, exact bool, opts []ops.Option)) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for _, family := range families {
			for _, format := range reference.Formats {
				for name, budget := range map[string]ops.Option{"all": resident, "one": oneSlot} {
					t.Run(family+"/"+format+"/"+name, func(t *testing.T) {
						arithmetics(t, dev, hasFP4(family), func(t *testing.T, exact bool, opts ...ops.Option) {
							test(t, family, reference.Path(t, "models", family, format), exact, append(opts, budget))
						})
					})
				}
			}
		}
	})
}

func TestLogitsMatchTransformers(t *testing.T) {
	eachReference(t, reference.Families, func(t *testing.T, family, path string, exact bool, opts []ops.Option) {
		want, m := reference.Expected(t, family), load(t, path, opts...)
		mustMatch(t, whole(t, m, want.Ints("ids")), want.Floats("logits"), m.Vocabulary(), family, exact)
	})
}

func TestMoELayersMatchTransformers(t *testing.T) {
	eachReference(t, reference.WithLayerAnswers, func(t *testing.T, family, path string, exact bool, opts []ops.Option) {
		want := reference.Expected(t, family)
		index, err := strconv.Atoi(want.Metadata["moe.layer"])
		check(t, err)
		rt, ckpt := start(t, path, opts...)
		layer, err := rt.LoadMoE(ckpt, index)
		check(t, err)

		g := gorgonia.NewGraph()
		input := tensor.New(tensor.WithShape(want.Tensor("moe.input").Shape...), tensor.WithBacking(want.Floats("moe.input")))
		y, err := ops.MoE(gorgonia.NodeFromAny(g, input, gorgonia.WithName("x")), layer)
		check(t, err)
		machine := gorgonia.NewTapeMachine(g)
		defer machine.Close()
		check(t, machine.RunAll())

		tolerance := map[bool]float64{true: 1e-4, false: 2e-2}[exact]
		if diff := reference.Error(y.Value().Data().([]float32), want.Floats("moe.output")); !(diff <= tolerance) {
			t.Errorf("the output is off by %.3g, and the tolerance is %g", diff, tolerance)
		}
	})
}

func TestTokenByTokenMatchesTheWholePrompt(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for _, family := range reference.Families {
			t.Run(family, func(t *testing.T) {
				arithmetics(t, dev, hasFP4(family), func(t *testing.T, exact bool, opts ...ops.Option) {
					ids, m := reference.Expected(t, family).Ints("ids"), load(t, ggufOf(t, family), append(opts, resident)...)
					mustMatch(t, stepwise(t, sequence(t, m), ids), whole(t, m, ids), m.Vocabulary(), family, exact)
				})
			})
		}
	})
}

func TestGopherMatchesTransformers(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		arithmetics(t, dev, true, func(t *testing.T, exact bool, opts ...ops.Option) {
			want, m := reference.Expected(t, "gopher-moe"), load(t, reference.Gopher(t), append(opts, ops.ExpertShare(0.25))...)
			mustMatch(t, whole(t, m, want.Ints("ids")), want.Floats("logits"), m.Vocabulary(), "gopher-moe", exact)
		})
	})
}

func TestGopherContinuesAsTransformersDoesUntilACloseCall(t *testing.T) {
	var cases []struct {
		Prompt  []int `json:"prompt_ids"`
		IDs     []int
		Margins []float64
	}
	text, err := os.ReadFile(reference.Path(t, "models", "gopher-moe", "greedy.json"))
	check(t, err)
	check(t, json.Unmarshal(text, &cases))
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		m := load(t, reference.Gopher(t), ops.Device(dev), ops.ExpertShare(0.25))
		for _, c := range cases {
			s, unread := sequence(t, m), c.Prompt
			for i := 0; i < len(c.IDs) && c.Margins[i] >= 0.3; i++ {
				logits := next(t, s, unread...)
				if got := slices.Index(logits, slices.Max(logits)); got != c.IDs[i] {
					t.Errorf("token %d after %v is %d, want %d by a margin of %v", i, c.Prompt, got, c.IDs[i], c.Margins[i])
					break
				}
				unread = c.IDs[i : i+1]
			}
		}
	})
}

func TestNoBudgetTierOrDelayChangesABit(t *testing.T) {
	budgets := map[string][]ops.Option{
		"all": {resident}, "quarter": {ops.ExpertShare(0.25)}, "one": {oneSlot},
		"all,ring": {resident, ops.HostMemory(0)}, "quarter,ring": {ops.ExpertShare(0.25), ops.HostMemory(0)},
		"one,ring": {oneSlot, ops.HostMemory(0)}, "quarter,half": {ops.ExpertShare(0.25), ops.HostShare(0.5)},
	}
	for family, path := range map[string]string{
		"gopher-moe": reference.Gopher(t), "qwen3_moe": ggufOf(t, "qwen3_moe"), "qwen3_5_moe": ggufOf(t, "qwen3_5_moe"),
		"gpt_oss": reference.Path(t, "models", "gpt_oss", "hf"),
	} {
		ids, first := reference.Expected(t, family).Ints("ids"), map[device.Kind][]float32{}
		t.Run(family, func(t *testing.T) {
			devicetest.Each(t, func(t *testing.T, dev device.Device) {
				for name, opts := range budgets {
					t.Run(name, func(t *testing.T) {
						m, kind := load(t, path, append(opts, ops.Device(dev))...), dev.Info().Kind
						got := append(whole(t, m, ids), stepwise(t, sequence(t, m), ids[:6])...)
						if first[kind] == nil {
							first[kind] = got
						}
						if !sameBits(got, first[kind]) {
							t.Errorf("the logits differ by %.3g from the first run's", reference.Error(got, first[kind]))
						}
					})
				}
			})
		})
	}
}
