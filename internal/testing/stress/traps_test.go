package stress

import (
	"math"
	"slices"
	"testing"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// weigh returns the weight that router gives each of four experts for logits, and then that of the
// shared expert. Expert e yields the eth unit vector, so the layer's output is just those weights.
func weigh(t *testing.T, dev device.Device, router moe.Router, logits ...float32) []float32 {
	const experts, hidden = 4, 32
	units := func(first, n int) ops.ExpertTensors {
		zeros := func(shape ...int) *tensor.Dense {
			return tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(shape...))
		}
		x := ops.ExpertTensors{Up: zeros(n, hidden, hidden), Down: zeros(n, hidden, hidden), DownBias: zeros(n, hidden)}
		for e := range n {
			x.DownBias.Float32s()[e*hidden+first+e] = 1
		}
		return x
	}
	l := must(units(0, experts).Layer(nil, router.TopK))
	l.Router, l.Shared = router, must(units(experts, 1).Shared())
	rt, g := must(ops.NewRuntime(ops.Device(dev), ops.ExpertMemory(0))), gorgonia.NewGraph()
	defer func() { check(t, rt.Close()) }()
	x := gorgonia.NodeFromAny(g, tensor.Ones(tensor.Float32, hidden), gorgonia.WithName("x"))
	y := must(ops.MoEFromLogits(x, gorgonia.NodeFromAny(g, tensor.New(tensor.WithBacking(logits)), gorgonia.WithName("logits")), must(rt.NewMoE(l))))
	check(t, gorgonia.NewTapeMachine(g).RunAll())
	return y.Value().Data().([]float32)[:experts+1]
}

func TestRoutersWeighAsTheirModelsWereTrainedTo(t *testing.T) {
	nan, inf := float32(math.NaN()), float32(math.Inf(1))
	quarter, threeQuarters := float32(-math.Log(3)), float32(math.Log(3)) // as logits of a sigmoid
	sigmoid := moe.Router{TopK: 2, Scoring: moe.Sigmoid}
	biased, scaled := sigmoid, sigmoid
	biased.SelectionBias, scaled.Scale = []float32{-9, -5, -9, -4}, 2.5
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for name, c := range map[string]struct {
			router       moe.Router
			logits, want []float32
		}{
			"a bias chooses, even among negative scores, but does not weight": {biased, []float32{9, quarter, 9, threeQuarters}, []float32{0, 0.25, 0, 0.75, 1}},
			"the scale leaves the shared expert alone":                        {scaled, []float32{-9, 0, 0, -9}, []float32{0, 1.25, 1.25, 0, 1}},
			"ties go to the lowest indices":                                   {moe.Router{TopK: 2}, []float32{3, 3, 3, 3}, []float32{0.25, 0.25, 0, 0, 1}},
			"NaN ranks last, and infinity first":                              {sigmoid, []float32{nan, -inf, 0, inf}, []float32{0, 0, 0.5, 1, 1}},
		} {
			if got := weigh(t, dev, c.router, c.logits...); !(reference.Error(got, c.want) <= 1e-6) {
				t.Errorf("%s: the weights are %v, want %v", name, got, c.want)
			}
		}
	})
}

func TestALongPromptLeavesAChatWarm(t *testing.T) {
	rt, models := load(t, []ops.Option{ops.DeviceName("cpu"), ops.ExpertShare(0.5)}, reference.Gopher(t))
	chat, paste := must(models[0].NewSequence()), must(models[0].NewSequence())
	misses := func() int {
		before := rt.Stats().Cache.Misses
		must(chat.Rewind(0))
		for _, id := range []int{5, 6} {
			must(chat.Append(t.Context(), []int{id}))
		}
		return rt.Stats().Cache.Misses - before
	}
	cold := misses()
	for range 8 {
		misses()
	}
	must(paste.Append(t.Context(), randomIDs(1, 250)))
	if after := misses(); 4*after > cold {
		t.Errorf("the chat misses %d times after a prompt, and %d when cold", after, cold)
	}
}

func TestMemoryStaysInItsBudgetsAsTopicsChange(t *testing.T) {
	const arena, hostTier = 1 << 20, 2 << 20
	dev := devicetest.Watch(t, devicetest.Discrete(host.New()))
	rt, models := load(t, []ops.Option{ops.Device(dev), ops.ExpertMemory(arena), ops.HostMemory(hostTier), ops.RingSlots(2)}, reference.Gopher(t))
	s := must(models[0].NewSequence())
	var first devicetest.Usage
	for topic := range 12 {
		must(s.Rewind(0))
		for _, id := range randomIDs(uint64(topic), 12) {
			must(s.Append(t.Context(), []int{160*topic + id%160}))
		}
		live := dev.Live()
		if topic == 0 {
			first = live
		}
		if live.DeviceBytes != first.DeviceBytes || live.PinnedBytes != first.PinnedBytes {
			t.Fatalf("topic %d has %+v, and the first had %+v", topic, live, first)
		}
	}
	ring := 2 * slotBytes(t, dev, reference.Gopher(t))
	if stats := rt.Stats(); stats.ArenaBytes > arena || stats.Cache.PinnedBytes > hostTier+ring || stats.Cache.Host.Evictions == 0 {
		t.Errorf("a tier is over its budget, or the host tier never had to choose: %+v", stats)
	}
}

// The model's experts would fill the device, and a prompt's results are large beside what is left.
func TestAnAutomaticBudgetThatLoadsAlsoServesItsWholeContext(t *testing.T) {
	if testing.Short() {
		t.Skip("writes a model of 100 MB")
	}
	j := job{layers: 2, experts: 1024, topK: 8, hidden: 512, prompt: 4096}
	ckpt := must(checkpoint.Open(j.save(t)))
	defer func() { check(t, ckpt.Close()) }()
	var outcomes []bool
	for _, limit := range []int{100 << 20, 150 << 20, 220 << 20} {
		dev := devicetest.Watch(t, devicetest.Discrete(host.New()))
		dev.LimitMemory(limit)
		rt := must(ops.NewRuntime(ops.Device(dev)))
		m, err := llm.Load(rt, ckpt, llm.Options{})
		if outcomes = append(outcomes, err == nil); err == nil {
			if _, err := must(m.NewSequence()).Append(t.Context(), randomIDs(1, j.prompt)); err != nil {
				t.Errorf("with %d MiB it loads, and then: %v", limit>>20, err)
			}
			t.Logf("%d MiB: %d for the arena, %d at the peak", limit>>20, rt.Stats().ArenaBytes>>20, rt.Stats().PeakDeviceBytes>>20)
		} else if reference.Refused(t, err, "free", "are needed"); !errors.Is(err, device.ErrOutOfMemory) {
			t.Errorf("%v is not ErrOutOfMemory", err)
		}
		check(t, rt.Close())
	}
	if !slices.Contains(outcomes, true) || !slices.Contains(outcomes, false) {
		t.Errorf("the devices must lie on both sides of what loads: %v", outcomes)
	}
}
