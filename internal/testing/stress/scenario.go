// Package stress tests the whole product under faults, load and growth. Only tests import it.
//
// Its tests take a sample by default. The flags -all and -steps make them whole; see docs/faults.md.
package stress

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// Hybrid returns the smallest model that has every kind of state: a layer with a delta net, and
// one with attention. Both have routed and shared experts.
func Hybrid(t testing.TB) *variant.Model {
	m := variant.Hub(t, "qwen3_5_moe")
	text := m.Config["text_config"].(map[string]any)
	text["num_hidden_layers"], text["max_position_embeddings"] = 2, 1<<16
	text["layer_types"] = []string{"linear_attention", "full_attention"}
	renumber := strings.NewReplacer("layers.3.", "layers.1.", "layers.1.", "layers.3.")
	tensors := map[string]variant.Tensor{}
	for name, x := range m.Tensors {
		tensors[renumber.Replace(name)] = x
	}
	m.Tensors = tensors
	return m
}

// A Tier is a place that missing experts come from, with a budget that makes many miss.
type Tier struct {
	Name    string
	Options []ops.Option
}

// Tiers returns the tiers that dev has.
func Tiers(dev device.Device) []Tier {
	tier := func(name string, host ops.Option) Tier {
		return Tier{name, []ops.Option{ops.ExpertShare(0.25), host}}
	}
	if dev.Info().Integrated {
		return []Tier{tier("slots", ops.HostMemory(0))}
	}
	return []Tier{
		tier("ring", ops.HostMemory(0)), tier("second cache", ops.HostShare(0.5)),
		{"pinned file", []ops.Option{ops.ExpertShare(0.6), ops.HostShare(1), ops.ShareMisses()}}, // room for a batch to be one graph
	}
}

// A Scenario is one program's life, from opening a checkpoint to closing everything.
type Scenario struct {
	Path    string
	Options []ops.Option

	ckpt           *checkpoint.Checkpoint
	rt             *ops.Runtime
	model          *llm.Model
	sequence, fork *llm.Sequence
	layer          *ops.Layer
}

// A Stage is a part of a Scenario that may be tried again if it fails. Some have a result.
type Stage struct {
	Name string
	Do   func() ([]float32, error)
}

// Stages returns what the scenario does before Close, in order.
func (s *Scenario) Stages(t testing.TB) []Stage {
	read := func(ids ...int) func() ([]float32, error) {
		return func() ([]float32, error) { return s.sequence.Append(t.Context(), ids) }
	}
	prompt := make([]int, 255) // so that the second token after it makes the KV cache grow
	for i := range prompt {
		prompt[i] = i * i % 300
	}
	return []Stage{
		{"open", func() (_ []float32, err error) { s.ckpt, err = checkpoint.Open(s.Path); return }},
		{"start", func() (_ []float32, err error) { s.rt, err = ops.NewRuntime(s.Options...); return }},
		{"load", func() (_ []float32, err error) { s.model, err = llm.Load(s.rt, s.ckpt, llm.Options{}); return }},
		{"compile", func() (_ []float32, err error) { s.sequence, err = s.model.NewSequence(); return }},
		{"prefill", read(prompt...)},
		{"decode", read(7)},
		{"grow", read(8)},
		{"fork", func() (_ []float32, err error) { s.fork, err = s.sequence.Fork(); return }},
		{"mixed batch", s.together(t, []int{1}, []int{2, 3, 4})},
		{"decode a batch", s.together(t, []int{5}, []int{6})},
		{"add a layer", func() (_ []float32, err error) { s.layer, err = s.rt.LoadMoE(s.ckpt, 1); return }},
		{"backward", s.backward},
		{"clean up", func() (_ []float32, err error) { _, err = s.rt.Cleanup(); return }},
		{"resume", read(9, 10, 11)},
	}
}

// together returns a stage in which the sequence and its fork take a step. Each fails by itself, so another
// try is of those that have.
func (s *Scenario) together(t testing.TB, ids, forkIDs []int) func() ([]float32, error) {
	logits := map[*llm.Sequence][]float32{}
	return func() (_ []float32, err error) {
		entries := []llm.Entry{{Sequence: s.sequence, IDs: ids}, {Sequence: s.fork, IDs: forkIDs}}
		entries = slices.DeleteFunc(entries, func(e llm.Entry) bool { return logits[e.Sequence] != nil })
		s.model.Step(t.Context(), entries)
		for _, e := range entries {
			logits[e.Sequence], err = e.Logits, cmp.Or(err, e.Err)
		}
		return slices.Concat(logits[s.sequence], logits[s.fork]), err
	}
}

// backward returns the gradient of the input of a layer whose experts are frozen.
func (s *Scenario) backward() ([]float32, error) {
	values := make([]float32, 3*s.ckpt.Config().Hidden)
	for i := range values {
		values[i] = float32(math.Sin(float64(i)))
	}
	g := gorgonia.NewGraph()
	x := gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(3, len(values)/3), tensor.WithBacking(values)))
	y := gorgonia.Must(ops.Download(gorgonia.Must(ops.MoE(gorgonia.Must(ops.Upload(x, s.rt)), s.layer))))
	grads, err := gorgonia.Grad(gorgonia.Must(gorgonia.Sum(y)), x)
	if err != nil {
		return nil, err
	}
	m, err := ops.NewMachine(g)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	if err := m.RunAll(); err != nil {
		return nil, err
	}
	return grads[0].Value().Data().([]float32), nil
}

// Close closes whatever the scenario has opened.
func (s *Scenario) Close() (err error) {
	for _, sequence := range []*llm.Sequence{s.sequence, s.fork} {
		if sequence != nil {
			err = cmp.Or(err, sequence.Close())
		}
	}
	if s.rt != nil {
		err = cmp.Or(err, s.rt.Close())
	}
	if s.ckpt != nil {
		err = cmp.Or(err, s.ckpt.Close())
	}
	return err
}

// Results are the right results of a scenario's stages, by name.
type Results map[string][]float32

// Resident runs the scenario with every expert on dev and nothing failing.
func Resident(t testing.TB, path string, dev device.Device) Results {
	t.Helper()
	s, results := &Scenario{Path: path, Options: []ops.Option{ops.Device(dev), ops.ExpertShare(1)}}, Results{}
	defer s.Close()
	for _, stage := range s.Stages(t) {
		result, err := stage.Do()
		if err != nil {
			t.Fatalf("%s: %v", stage.Name, err)
		}
		results[stage.Name] = slices.Clone(result)
	}
	return results
}

// Try does a stage, and ends the test if it succeeds with anything but the right bits.
func (want Results) Try(t testing.TB, stage Stage) error {
	t.Helper()
	got, err := stage.Do()
	if err == nil && !sameBits(got, want[stage.Name]) {
		t.Fatalf("%s gave a wrong result and no error", stage.Name)
	}
	return err
}

// sameBits is false wherever there is a NaN.
func sameBits(a, b []float32) bool {
	return slices.EqualFunc(a, b, func(x, y float32) bool { return x == y && math.Float32bits(x) == math.Float32bits(y) })
}
