package llm_test

import (
	"context"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/moe/lora"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

// eachAdapter runs test for each of PEFT's adapters, on both formats of its model.
func eachAdapter(t *testing.T, test func(t *testing.T, family, path, adapter string, want *reference.File)) {
	for _, entry := range must(os.ReadDir(reference.Path(t, "lora"))) {
		for _, format := range reference.Formats {
			if !entry.IsDir() {
				continue
			}
			t.Run(entry.Name()+"/"+format, func(t *testing.T) {
				family := strings.TrimSuffix(entry.Name(), "-all")
				want := reference.Open(t, reference.Path(t, "lora", entry.Name(), "expected.safetensors"))
				test(t, family, reference.Path(t, "models", family, format), reference.Path(t, "lora", entry.Name(), "adapter"), want)
			})
		}
	}
}

func openAdapter(t *testing.T, ckpt *checkpoint.Checkpoint, path string) (lora.Base, lora.Adapters) {
	t.Helper()
	base, err := llm.AdapterBase(ckpt)
	check(t, err)
	folder, err := lora.Open(path, base)
	check(t, err)
	t.Cleanup(func() { check(t, folder.Close()) })
	return base, folder.Adapters
}

func TestAnAdaptedModelMatchesPEFT(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		eachAdapter(t, func(t *testing.T, family, path, adapter string, want *reference.File) {
			adapted := func(where ops.Option) *llm.Model {
				rt, ckpt := start(t, path, where, ops.Exact(), ops.ExpertShare(0.25))
				_, adapters := openAdapter(t, ckpt, adapter)
				return must(llm.Load(rt, ckpt, llm.Options{Adapters: adapters}))
			}
			m, ids, logits, cpu := adapted(ops.Device(dev)), want.Ints("ids"), want.Floats("logits"), dev.Info().Kind == device.CPU
			if !cpu && len(logits) < len(ids)*m.Vocabulary() { // a median takes all rows, and the CPU matches those that are kept
				logits = whole(t, adapted(onCPU), ids)
			}
			for _, got := range [][]float32{whole(t, m, ids), stepwise(t, sequence(t, m), ids)} {
				mustMatch(t, got[len(got)-len(logits):], logits, m.Vocabulary(), family, cpu)
			}
		})
	})
}

// A pupil is a model whose adapters take steps of plain descent at a rate of 1.
type pupil struct {
	*llm.Trainer
	rt    *ops.Runtime
	model *llm.Model
	base  lora.Base
	store *train.Store
}

func newPupil(t *testing.T, path, adapter string, opts ...ops.Option) pupil {
	t.Helper()
	rt, ckpt := start(t, path, opts...)
	base, adapters := openAdapter(t, ckpt, adapter)
	store := must(train.NewAdapters(t.TempDir(), train.SGD{Rate: 1}, adapters))
	t.Cleanup(func() { check(t, store.Close()) })
	m := must(llm.Load(rt, ckpt, llm.Options{Adapters: store.Adapters()}))
	return pupil{must(m.NewTrainer()), rt, m, base, store}
}

func (p pupil) step(t *testing.T, examples ...llm.Example) float64 {
	t.Helper()
	loss, err := p.Backward(t.Context(), examples, nil)
	check(t, err)
	check(t, p.store.Step())
	return loss
}

func (p pupil) saved(t *testing.T) *reference.File {
	dir := t.TempDir()
	check(t, lora.Save(dir, "test", p.base, p.store.Adapters()))
	return reference.Open(t, filepath.Join(dir, "adapter_model.safetensors"))
}

func (p pupil) values() (all []float32) {
	adapters := p.store.Adapters()
	for _, name := range slices.Sorted(maps.Keys(adapters)) {
		for expert := range adapters[name].Experts {
			all = slices.Concat(all, must(adapters[name].Read(expert, moe.AdapterA)), must(adapters[name].Read(expert, moe.AdapterB)))
		}
	}
	return all
}

func minus(a, b []float32) []float32 {
	difference := make([]float32, len(a))
	for i := range a {
		difference[i] = a[i] - b[i]
	}
	return difference
}

func TestTheLossAndEveryGradientMatchPEFT(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		eachAdapter(t, func(t *testing.T, _, path, adapter string, want *reference.File) {
			opts := []ops.Option{ops.Device(dev), ops.ExpertShare(0.25)}
			newPupil(t, path, adapter, append(opts, ops.Exact())...).mustLearn(t, want, 1e-3)
			// Adapters on everything include some of a few values, whose sums cancel too much for float16.
			if dev.Info().Kind != device.CPU && !strings.HasSuffix(filepath.Dir(adapter), "-all") {
				newPupil(t, path, adapter, opts...).mustLearn(t, want, 3e-2)
			}
		})
	})
}

// mustLearn takes a step, and compares its loss and its gradients with PEFT's.
func (p pupil) mustLearn(t *testing.T, want *reference.File, tolerance float64) {
	before := p.saved(t)
	if loss, wanted := p.step(t, llm.Example{IDs: want.Ints("ids")}), float64(want.Floats("loss")[0]); !(math.Abs(loss/wanted-1) <= tolerance) {
		t.Errorf("the loss is %v, want %v", loss, wanted)
	}
	after, worst := p.saved(t), 0.0
	if len(after.Tensors) != len(want.Tensors)-3 {
		t.Errorf("%d tensors are saved, and PEFT has %d", len(after.Tensors), len(want.Tensors)-3)
	}
	for _, tensor := range after.Tensors {
		diff := reference.Error(minus(before.Floats(tensor.Name), after.Floats(tensor.Name)), want.Floats("grad."+tensor.Name))
		if worst = max(worst, diff); !(diff <= tolerance) {
			t.Errorf("the gradient of %s is off by %.3g", tensor.Name, diff)
		}
	}
	t.Logf("worst gradient %.2g", worst)
}

// lesson returns examples that cross pages, windows and the tiles of the kernels.
func lesson(lengths ...int) (examples []llm.Example) {
	for seed, n := range lengths {
		e := llm.Example{IDs: make([]int, n), Counted: make([]bool, n)}
		for i := range n {
			e.IDs[i], e.Counted[i] = (i*i+7*seed)%300, i%5 != 3
		}
		examples = append(examples, e)
	}
	return examples
}

func fullyAdapted(t *testing.T, family string, opts ...ops.Option) pupil {
	return newPupil(t, ggufOf(t, family), reference.Path(t, "lora", family+"-all", "adapter"), opts...)
}

func TestNoBudgetChangesABitOfTraining(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for _, family := range []string{"qwen3_5_moe", "gpt_oss", "deepseek_v3"} {
			trained := func(opts ...ops.Option) []float32 {
				p := fullyAdapted(t, family, append(opts, ops.Device(dev))...)
				p.step(t, lesson(20, 3)...)
				p.step(t, lesson(2)...)
				return p.values()
			}
			if !sameBits(trained(oneSlot, ops.HostMemory(0)), trained(resident)) {
				t.Errorf("%s: one slot gives other bits", family)
			}
		}
	})
}

// tunedGopher returns a folder with an adapter on all of gopher-moe, whose weights are quantised, and some of its text.
func tunedGopher(t *testing.T) (dir string, e llm.Example) {
	rt, ckpt := start(t, reference.Gopher(t), onCPU)
	base := must(llm.AdapterBase(ckpt))
	store := must(train.NewAdapters(t.TempDir(), train.AdamW{Rate: 4e-2}, lora.New(must(base.Select("all")), 4, 8, 0)))
	t.Cleanup(func() { check(t, store.Close()) })
	m := must(llm.Load(rt, ckpt, llm.Options{Adapters: store.Adapters()}))
	e.IDs = reference.Expected(t, "gopher-moe").Ints("ids")[:24]
	pupil{Trainer: must(m.NewTrainer()), store: store}.step(t, lesson(24)...)
	dir = t.TempDir()
	check(t, lora.Save(dir, "test", base, store.Adapters()))
	return dir, e
}

func gradientOf(t *testing.T, path, adapter string, e llm.Example, opts ...ops.Option) []float32 {
	p := newPupil(t, path, adapter, opts...)
	before := p.values()
	p.step(t, e)
	return minus(before, p.values())
}

func TestAdaptersOnQuantisedWeightsKeepCloseToExactOnes(t *testing.T) {
	adapter, e := tunedGopher(t)
	logits := func(t *testing.T, opts ...ops.Option) (*llm.Model, []float32) {
		rt, ckpt := start(t, reference.Gopher(t), opts...)
		_, adapters := openAdapter(t, ckpt, adapter)
		m := must(llm.Load(rt, ckpt, llm.Options{Adapters: adapters}))
		return m, stepwise(t, sequence(t, m), e.IDs)
	}
	gradient := func(t *testing.T, opts ...ops.Option) []float32 {
		return gradientOf(t, reference.Gopher(t), adapter, e, opts...)
	}
	m, want := logits(t, onCPU, ops.Exact())
	if diff := reference.Error(whole(t, load(t, reference.Gopher(t), onCPU), e.IDs), want); !(diff > 0.1) {
		t.Fatalf("the adapter moves the logits by only %.3g", diff)
	}
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		_, got := logits(t, ops.Device(dev))
		if mustMatch(t, got, want, m.Vocabulary(), "", false); dev.Info().Kind == device.CPU {
			return // whose forward pass rounds to 8 bits
		}
		if diff := reference.Error(gradient(t, ops.Device(dev)), gradient(t, onCPU, ops.Exact())); !(diff <= 3e-2) {
			t.Errorf("on tensor cores the gradient is off by %.3g", diff)
		}
	})
}

// With every expert chosen no routing can flip, and what is left is the forward pass's rounding to 8 bits.
// That moves the logits by 1%, and the gradient by 2 to 4%.
func TestTheCPUsDefaultGradientIsOffOnlyByRounding(t *testing.T) {
	adapter, e := tunedGopher(t)
	m := variant.ReadGGUF(t, reference.Gopher(t))
	m.Metadata["qwen3moe.expert_used_count"] = m.Metadata["qwen3moe.expert_count"]
	path := m.Save()
	if diff := reference.Error(gradientOf(t, path, adapter, e, onCPU), gradientOf(t, path, adapter, e, onCPU, ops.Exact())); !(diff <= 5e-2) {
		t.Errorf("the gradient is off by %.3g", diff)
	}
}

// fuse stores some matrices of a layer as one.
func fuse(m *variant.Model, layer, whole string, parts ...string) {
	fused := m.Take(layer + parts[0] + ".weight")
	for _, name := range parts[1:] {
		x := m.Take(layer + name + ".weight")
		fused.Data, fused.Shape[0] = slices.Concat(fused.Data, x.Data), fused.Shape[0]+x.Shape[0]
	}
	m.Tensors[layer+whole+".weight"] = fused
}

func TestAnAdapterLearnsTheSameHoweverAGGUFJoinsItsMatrices(t *testing.T) {
	qwen35, next := variant.GGUF(t, "qwen3_5_moe"), variant.GGUF(t, "qwen3_next")
	fuse(qwen35, "blk.0.", "attn_qkv_gate", "attn_qkv", "attn_gate")
	fuse(qwen35, "blk.1.", "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
	fuse(qwen35, "blk.3.", "attn_qkv", "attn_q", "attn_k", "attn_v")
	next.Take("blk.0.attn_qkv.weight")
	next.Take("blk.0.attn_gate.weight")
	next.Tensors["blk.0.ssm_in.weight"] = variant.Hub(t, "qwen3_next").Take("model.layers.0.linear_attn.in_proj_qkvz.weight")
	for family, m := range map[string]*variant.Model{"qwen3_5_moe": qwen35, "qwen3_next": next, "deepseek_v3": olderDeepSeek(t)} {
		joined, usual := newPupil(t, m.Save(), reference.Path(t, "lora", family+"-all", "adapter"), onCPU), fullyAdapted(t, family, onCPU)
		if joined.step(t, lesson(5)...) != usual.step(t, lesson(5)...) || !sameBits(joined.values(), usual.values()) {
			t.Errorf("%s: the step differs", family)
		}
	}
}

func TestPackedExamplesDoNotSeeEachOther(t *testing.T) {
	for _, family := range []string{"qwen3_next", "gemma4"} {
		examples, packed := lesson(70, 1, 2, 30), fullyAdapted(t, family, onCPU)
		start := packed.values()
		loss, tokens := packed.step(t, examples...), 0
		for _, e := range examples {
			tokens += e.Targets()
		}
		want := make([]float32, len(start))
		for _, e := range slices.DeleteFunc(examples, func(e llm.Example) bool { return e.Targets() == 0 }) {
			alone, share := fullyAdapted(t, family, onCPU), float64(e.Targets())/float64(tokens)
			loss -= share * alone.step(t, e)
			for i, grad := range minus(start, alone.values()) {
				want[i] += float32(share) * grad
			}
		}
		if diff := reference.Error(minus(start, packed.values()), want); !(diff <= 1e-4 && math.Abs(loss) <= 1e-5) {
			t.Errorf("%s: together, the gradient is off by %.3g and the loss by %.3g", family, diff, loss)
		}
	}
}

func TestAModelDecodesWithWhatItsAdaptersHaveJustLearned(t *testing.T) {
	p, e := newPupil(t, ggufOf(t, "qwen3_5_moe"), reference.Path(t, "lora", "qwen3_5_moe", "adapter"), onCPU), llm.Example{IDs: prompt}
	before := stepwise(t, sequence(t, p.model), e.IDs)
	p.step(t, e)
	after, sum := stepwise(t, sequence(t, p.model), e.IDs), 0.0
	for i, id := range e.IDs[1:] {
		row, total := after[i*p.model.Vocabulary():][:p.model.Vocabulary()], 0.0
		for _, logit := range row {
			total += math.Exp(float64(logit - row[id]))
		}
		sum += math.Log(total)
	}
	if loss := must(p.Loss(t.Context(), []llm.Example{e}, nil)); sameBits(before, after) || !(math.Abs(sum/float64(e.Targets())-loss) <= 1e-4) {
		t.Errorf("decoding gives a loss of %v, and the trainer %v", sum/float64(e.Targets()), loss)
	}
}

func TestABackwardPassThatFailsLeavesNoTrace(t *testing.T) {
	examples, clean := lesson(5, 3), fullyAdapted(t, "qwen3_next", onCPU)
	clean.step(t, examples...)

	dev := devicetest.Watch(t, devicetest.Discrete(host.New()))
	p := fullyAdapted(t, "qwen3_next", ops.Device(dev), oneSlot)
	for call := 0; ; call += 1 + call/8 {
		dev.FailAt(call)
		if _, err := p.Backward(t.Context(), examples, nil); !dev.Fired() {
			check(t, err)
			break
		}
		p.store.Discard()
	}
	dev.FailAt(-1)
	p.store.Discard()
	ctx, cancel := context.WithCancel(t.Context())
	_, err := p.Backward(ctx, lesson(61), func(done, total int) {
		if 10*done > 9*total { // before the first layer, and after the others
			cancel()
		}
	})
	if cancel(); !errors.Is(err, context.Canceled) {
		t.Fatalf("a cancelled pass returned %v", err)
	}
	reference.Refused(t, p.store.Step(), "incomplete", "Discard")
	p.store.Discard()
	if p.step(t, examples...); !sameBits(p.values(), clean.values()) {
		t.Error("the step differs from one that met no failure")
	}
}

func TestFamiliesWithoutGradientsSaySo(t *testing.T) {
	for _, family := range []string{"qwen4_exp", "deepseek_v4", "glm_moe_dsa", "glm5_next"} {
		rt, ckpt := start(t, ggufOf(t, family), onCPU)
		_, err := llm.AdapterBase(ckpt)
		reference.Refused(t, err, family, "cannot be trained yet")
		_, err = must(llm.Load(rt, ckpt, llm.Options{})).NewTrainer()
		reference.Refused(t, err, family, "cannot be trained yet")
	}
}
