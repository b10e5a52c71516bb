package lora

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/pkg/errors"
)

const peftRoot, innerWrapper = "base_model.model.", ".base_layer"

var (
	// factorName has the root, the name from the layer on, PEFT's wrappers, and the factor.
	factorName = regexp.MustCompile(`^((?:(?:model|language_model)\.)*)(layers\.\d+\..+?)((?:\.base_layer)*)\.lora_([AB])(?:\.default)?\.weight$`)
	// otherModality matches the parts of a model that text never passes through.
	otherModality = regexp.MustCompile(`(^|\.)(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\.`)
	// oneExpert matches what transformers 4 had, a module for each matrix of each expert.
	oneExpert = regexp.MustCompile(`^(.+\.experts)\.(\d{1,9})\.(gate_proj|w1|up_proj|w3|down_proj|w2)$`)
)

// respell gives one spelling to the modules that transformers has renamed.
func respell(name string) string {
	name = strings.Replace(name, ".block_sparse_moe.", ".mlp.", 1)
	for _, router := range []string{".mlp.router", ".mlp.router.layer"} {
		if layer, ok := strings.CutSuffix(name, router); ok {
			return layer + ".mlp.gate"
		}
	}
	return name
}

// configName returns what PEFT's settings call the target.
func (t Target) configName() string {
	if t.Kind == Router {
		return t.Name + ".weight"
	}
	return t.Name
}

// tensorStem returns what PEFT calls the module that holds a target's adapter. The experts' parameters
// have no modules. PEFT wraps their owner once for each that it adapts, with the first innermost.
func (t Target) tensorStem(adapters Adapters) string {
	if t.Kind != Routed {
		return t.Name
	}
	owner := t.Name[:strings.LastIndexByte(t.Name, '.')]
	if _, both := adapters[owner+".down_proj"]; both && endsWith(t.Name, fusedName) {
		return owner + innerWrapper
	}
	return owner
}

// brands has, for how a family's name starts, the words by which its models are known.
var brands = map[string][]string{
	"qwen": {"qwen"}, "gpt_oss": {"gptoss"}, "glm": {"glm"}, "mixtral": {"mixtral"}, "olmoe": {"olmoe"}, "granite": {"granite"},
	"gemma": {"gemma"}, "minimax": {"minimax"}, "deepseek": {"deepseek", "kimi", "moonlight", "glm"},
	"glm4_moe_lite": {"deepseek"}, // which its GGUFs from llama.cpp say that they are
}

// checkBrand refuses an adapter whose base is named after other families only. Shapes cannot always tell.
func (b Base) checkBrand(key, name string) error {
	plain := func(name string) string {
		return strings.NewReplacer("-", "", "_", "").Replace(strings.ToLower(path.Base(strings.ReplaceAll(name, `\`, "/"))))
	}
	foreign := false
	for family, words := range brands {
		if slices.ContainsFunc(words, func(word string) bool { return strings.Contains(plain(name), word) }) {
			if strings.HasPrefix(b.Family, family) {
				return nil
			}
			foreign = true
		}
	}
	if foreign && plain(name) != plain(b.Name) {
		return errors.Errorf("it is for another model: its %s is %.128q, and this one's family is %s", key, name, b.Family)
	}
	return nil
}
