package llm

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/moe/lora"
)

// An adapter is made for a model as transformers has it. This file has those names, and origins.go the layouts.

// moduleNames has transformers' names for the modules that blocks multiply by.
var moduleNames = map[string]string{
	"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj", "attn_output": "self_attn.o_proj",
	"attn_q_a": "self_attn.q_a_proj", "attn_q_b": "self_attn.q_b_proj",
	"attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa", "attn_kv_b": "self_attn.kv_b_proj",

	"attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z", "ssm_in": "linear_attn.in_proj_qkvz",
	"ssm_alpha": "linear_attn.in_proj_a", "ssm_beta": "linear_attn.in_proj_b", "ssm_ba": "linear_attn.in_proj_ba",
	"ssm_out": "linear_attn.out_proj",

	"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj", "ffn_gate_inp": "router.proj",
}

// AdapterBase describes a model to package lora. For a family that cannot be trained, the error matches
// [checkpoint.ErrUnsupported].
func AdapterBase(ckpt *checkpoint.Checkpoint) (lora.Base, error) {
	b, err := walk(ckpt, nil)
	if err != nil {
		return lora.Base{}, err
	}
	return b.adapterBase()
}

func (m *Model) checkTrainable() error {
	if families[m.config.Family].network.experts == "" {
		return fmt.Errorf("a %s model cannot be trained yet, so adapters for it are %w", m.config.Family, checkpoint.ErrUnsupported)
	}
	return nil
}

// adaptLayers completes a survey's targets, and checks the model's adapters against them.
func (b *builder) adaptLayers() error {
	if err := b.checkTrainable(); err != nil {
		if len(b.adapters) > 0 {
			return err
		}
		return nil
	}
	for i := range b.layers {
		b.layerAdapters = append(b.layerAdapters, b.block(i).networkAdapters())
	}
	return lora.Base{Targets: b.targets}.Check(b.adapters)
}

func (b *builder) adapterBase() (lora.Base, error) {
	ckpt, family := b.weights.ckpt, b.config.Family
	base := lora.Base{Name: cmp.Or(b.config.Name, ckpt.Path()), Family: family, Root: "model.", Targets: b.targets}
	// Two families are published with a vision tower. A GGUF has lost it, but an adapter is for the whole.
	norm := ckpt.Spelling("blk.0.attn_norm.weight")
	if strings.Contains(norm, "language_model.") || strings.HasPrefix(norm, "blk.") && (family == "qwen3_5_moe" || family == "gemma4") {
		base.Root = "model.language_model."
	}
	return base, b.checkTrainable()
}

// target notes that a module of the layer can have an adapter, and returns the one it has, if any.
func (b block) target(module string, t lora.Target, view moe.View) moe.Adapter {
	t.Name = "layers." + strconv.Itoa(b.index) + "." + module
	if !b.listed[t.Name] {
		b.listed[t.Name], b.targets = true, append(b.targets, t)
	}
	a, ok := b.adapters[t.Name]
	if ok {
		a.View = view
	}
	return a
}

// adapt gives the weight that is stored under a key any adapter of its origin.
func (b block) adapt(key string, o origin) {
	name, ok := moduleNames[o.module]
	if !ok {
		return
	}
	t := lora.Target{Inputs: o.inputs, Outputs: o.outputs, Experts: 1}
	if o.module == "ffn_gate_inp" {
		t.Kind = lora.Gate
	} else if strings.HasPrefix(o.module, "ffn_") {
		t.Kind = lora.Shared
	}
	b.weights.byName[key].adapter = b.target(name, t, o.view)
}

// networkAdapters returns those of the layer's experts and router.
func (b block) networkAdapters() (a moe.LayerAdapters) {
	l, names := b.layers[b.index], families[b.config.Family].network
	target := func(module string, kind lora.Kind, experts, outputs, inputs int, rows []int) moe.Adapter {
		return b.target(module, lora.Target{Inputs: inputs, Outputs: outputs, Experts: experts, Kind: kind}, moe.View{Rows: rows})
	}
	if width := l.FFN.Width; l.Experts > 0 {
		fused := grouping{1, []int{width, width}}
		if names.interleaved {
			fused = grouping{width, []int{1, 1}}
		}
		a.Routed.Gate = target(names.experts+".gate_up_proj", lora.Routed, l.Experts, 2*width, l.Hidden, fused.rows("", 0).list())
		a.Routed.Up = target(names.experts+".gate_up_proj", lora.Routed, l.Experts, 2*width, l.Hidden, fused.rows("", 1).list())
		a.Routed.Down = target(names.experts+".down_proj", lora.Routed, l.Experts, l.Hidden, width, nil)
	} else {
		names.shared = "mlp"
	}
	if l.Router.Weight.Data != nil {
		a.Router = target(names.router, lora.Router, 1, l.Experts, l.Hidden, nil)
	}
	if l.Shared == nil || names.shared == "" {
		return a
	}
	width := l.Shared.FFN.Width
	a.Shared.Gate = target(names.shared+".gate_proj", lora.Shared, 1, width, l.Hidden, nil)
	a.Shared.Up = target(names.shared+".up_proj", lora.Shared, 1, width, l.Hidden, nil)
	a.Shared.Down = target(names.shared+".down_proj", lora.Shared, 1, l.Hidden, width, nil)
	if l.Shared.Gate.Data != nil {
		a.SharedGate = target(names.shared+"_gate", lora.Gate, 1, 1, l.Hidden, nil)
	}
	return a
}
