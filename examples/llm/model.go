// Package llm runs language models as Gorgonia graphs, built from package ops alone.
//
// A [Model] holds the weights and the graph, and each [Sequence] of it a KV cache. [Model.Step] advances
// many at once. A family of models is one short file that builds a layer from the blocks in blocks.go; read
// qwen3.go first.
package llm

import (
	"cmp"
	"context"
	"fmt"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/moe/lora"
	"github.com/sluice/sluice/ops"
)

// defaultContext is the most that automatic budgets leave room for, unless told.
const defaultContext = 4096

// Options tunes loading. The zero value is sound.
type Options struct {
	// Context is how many tokens automatic budgets leave room to read and keep; by default 4,096, or
	// the model's context if that is less. A sequence may grow past it while memory lasts.
	Context int
	// Progress, if set, is told how far the filling of the expert cache has come.
	Progress func(done, total int)
	// Adapters change the model: see [AdapterBase]. Their sources must stay open as long as the checkpoint.
	Adapters lora.Adapters
	// TrainTokens has automatic budgets leave room for a [Trainer] that is given so many tokens at once, in
	// examples of up to Context.
	TrainTokens int
}

// A Model is a language model on a runtime, which owns its memory. It is safe for concurrent use,
// and usable until the runtime or the checkpoint is closed.
type Model struct {
	rt      *ops.Runtime
	config  checkpoint.Config
	decoder checkpoint.Decoder
	layer   func(b block, x node) node
	weights *weights

	layers  []moe.Layer
	experts []*ops.Layer
	nGrams  map[int]*checkpoint.NGrams // by layer
	graphs  graphPool

	surveyed footprint

	adapters      lora.Adapters
	layerAdapters []moe.LayerAdapters
}

// Load puts a checkpoint's dense weights on the runtime's device, and fills its expert cache. What a
// failed Load has put there stays until the runtime is closed.
func Load(rt *ops.Runtime, ckpt *checkpoint.Checkpoint, opts Options) (*Model, error) {
	return LoadContext(context.Background(), rt, ckpt, opts)
}

// LoadContext is [Load], which ctx can cut short.
func LoadContext(ctx context.Context, rt *ops.Runtime, ckpt *checkpoint.Checkpoint, opts Options) (*Model, error) {
	m, _, err := survey(rt, ckpt, opts)
	if err != nil {
		return nil, err
	}
	layersErr := make(chan error, 1)
	go func() { layersErr <- m.loadLayers(ctx) }()
	if err := cmp.Or(m.weights.load(ctx, rt), <-layersErr); err != nil {
		return nil, err
	}
	if err := rt.Prepare(ctx, opts.Progress); err != nil {
		return nil, err
	}
	return m, nil
}

// loadLayers loads routers and shared experts. It goes in order, as the cache looks a layer ahead.
func (m *Model) loadLayers(ctx context.Context) error {
	for i, l := range m.layers {
		experts, err := m.rt.NewMoE(l)
		if err == nil && len(m.adapters) > 0 {
			experts, err = experts.Adapt(m.layerAdapters[i])
		}
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return errors.Wrapf(err, "loading layer %d", i)
		}
		m.experts = append(m.experts, experts)
	}
	return nil
}

// Context returns the length of the longest sequence.
func (m *Model) Context() int { return m.config.Context }

// Vocabulary returns how many token ids there are, and so how many logits a position has.
func (m *Model) Vocabulary() int { return m.config.Vocabulary }

// A Description says what a model would take on a runtime.
type Description struct {
	Layers     []moe.Layer
	DenseBytes int // all weights but the routed experts
	Context    int // the tokens that room is left for
	KVBytes    int // that room: their keys and values, and any recurrent state
	Plan       ops.Plan
}

// Describe makes every check that [Load] does, and reserves the same room, but loads nothing. If the
// model does not fit, the error matches device.ErrOutOfMemory and the description lacks only the two budgets.
func Describe(rt *ops.Runtime, ckpt *checkpoint.Checkpoint, opts Options) (Description, error) {
	_, d, err := survey(rt, ckpt, opts)
	if err != nil {
		return Description{}, err
	}
	d.Plan, err = rt.Plan(d.Layers, d.DenseBytes)
	return d, err
}

// survey learns what the model needs, and reserves room for it.
func survey(rt *ops.Runtime, ckpt *checkpoint.Checkpoint, opts Options) (*Model, Description, error) {
	if opts.Context < 0 {
		return nil, Description{}, errors.Errorf("cannot leave room for a context of %d tokens", opts.Context)
	}
	b, err := walk(ckpt, opts.Adapters)
	if err != nil {
		return nil, Description{}, err
	}
	m := b.Model
	m.rt = rt
	description := m.describe(min(cmp.Or(opts.Context, defaultContext), m.Context()))
	rt.Reserve(description.KVBytes)
	rt.ReserveScratch(m.scratchBytes(min(description.Context, m.ChunkTokens())))
	if opts.TrainTokens > 0 {
		rt.ReserveScratch(m.trainingBytes(max(description.Context, min(opts.TrainTokens, m.ChunkTokens()))))
		err = m.checkTrainable()
	}
	return m, description, err
}

// walk goes through the model without a graph, to learn which weights it needs and check their shapes.
func walk(ckpt *checkpoint.Checkpoint, adapters lora.Adapters) (*builder, error) {
	m := &Model{config: ckpt.Config(), weights: newWeights(ckpt), nGrams: map[int]*checkpoint.NGrams{}, adapters: adapters}
	var err error
	if m.decoder, err = ckpt.Decoder(); err != nil {
		return nil, err
	}
	if m.layer = families[m.config.Family].layer; m.layer == nil {
		return nil, fmt.Errorf("architecture %q is %w", m.config.Family, checkpoint.ErrUnsupported)
	}
	for i := range ckpt.Layers() {
		l, err := ckpt.Layer(i)
		if err != nil {
			return nil, err
		}
		m.layers = append(m.layers, l)
	}
	for _, i := range m.decoder.NGramLayers {
		if m.nGrams[i], err = ckpt.NGrams(i); err != nil {
			return nil, errors.Wrap(err, ckpt.Path())
		}
	}
	b := &builder{Model: m, listed: map[string]bool{}}
	b.logits(nil, nil)
	if err := cmp.Or(m.weights.err, m.weights.checkAllWanted()); err != nil {
		return nil, errors.Wrap(err, ckpt.Path())
	}
	m.surveyed = b.footprint
	return b, b.adaptLayers()
}

func (m *Model) describe(tokens int) Description {
	d := Description{Layers: m.layers, DenseBytes: m.weights.bytes, Context: tokens, KVBytes: m.kvBytes(tokens)}
	for _, a := range m.adapters {
		if a.Experts == 1 { // the others stream
			d.DenseBytes += 4 * (a.Values(moe.AdapterA) + a.Values(moe.AdapterB))
		}
	}
	for _, l := range m.layers {
		if l.Experts > 0 {
			d.DenseBytes += l.Router.Weight.Size() + 4*(len(l.Router.Bias)+len(l.Router.SelectionBias)+len(l.Router.ExpertScales))
		}
		if s := l.Shared; s != nil {
			d.DenseBytes += moe.Layer{Hidden: l.Hidden, Experts: 1, FFN: s.FFN}.ExpertBytes() + s.Gate.Size()
		}
	}
	return d
}
