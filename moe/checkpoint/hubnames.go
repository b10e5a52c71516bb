package checkpoint

import (
	"fmt"
	"regexp"
	"strings"
)

// hubNames holds the names that transformers uses in most families. A family adds its own.
var hubNames = renaming{
	"embed_tokens.": "token_embd.", "norm.": "output_norm.", "lm_head.": "output.",

	"input_layernorm.": "attn_norm.", "post_attention_layernorm.": "ffn_norm.",

	"self_attn.q_proj.": "attn_q.", "self_attn.k_proj.": "attn_k.", "self_attn.v_proj.": "attn_v.",
	"self_attn.q_norm.": "attn_q_norm.", "self_attn.k_norm.": "attn_k_norm.", "self_attn.o_proj.": "attn_output.",

	"mlp.gate.": "ffn_gate_inp.", "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
	"mlp.shared_expert_gate.": "ffn_gate_inp_shexp.",
}

// The name of a feed-forward matrix is an owner, perhaps an expert's number, a projection and a suffix.
var (
	hubMatrix = regexp.MustCompile(`^(mlp(?:\.[a-z_]+)?)\.(?:(\d+)\.)?([a-z_]+_proj|w\d)(.*)$`)
	hubOwners = renaming{
		"mlp": denseOwner, "mlp.experts": routedOwner, "mlp.shared_expert": sharedOwner, "mlp.shared_experts": sharedOwner,
	}
	hubProjections = renaming{
		"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down", "gate_up_proj": "ffn_gate_up",
		"w1": "ffn_gate", "w3": "ffn_up", "w2": "ffn_down",
	}
	hubSuffixes = renaming{"": weight, ".weight": weight, ".bias": bias, "_bias": bias, "_blocks": blocks, "_scales": scales}
)

var (
	// hubRoot matches the path to the language model. Each class or trainer that holds the model adds
	// to it, and some releases of transformers add to it at every save.
	hubRoot = regexp.MustCompile(`^((model|language_model|base_model|pretrained_model|module)\.)*`)
	// torchWrappers removes what compiling, sharding and activation checkpointing put within names.
	torchWrappers = strings.NewReplacer("_orig_mod.", "", "_fsdp_wrapped_module.", "", "_checkpoint_wrapped_module.", "")
)

// A hubNaming turns the names of one folder into canonical ones, and back.
type hubNaming struct {
	own, all renaming // the family's names, and those with hubNames
	root     string   // what comes before "layers." in this folder
	block    string   // what it calls a layer's feed-forward part
}

func newHubNaming(f *family) *hubNaming {
	return &hubNaming{own: f.hubNames, all: hubNames.with(f.hubNames), root: "model.", block: "mlp."}
}

// canonical returns a tensor's canonical name. A name it does not know keeps its layer, so that it
// is refused there and not overlooked.
func (n *hubNaming) canonical(name string) string {
	name = torchWrappers.Replace(name)
	root := hubRoot.FindString(name)
	i, rest, inLayer := cutIndex(name[len(root):], "layers.")
	if !inLayer {
		name, _ = n.all.apply(name[len(root):])
		return name
	}
	n.root, name = root, rest
	if rest, ok := strings.CutPrefix(name, "block_sparse_moe."); ok {
		n.block, name = "block_sparse_moe.", "mlp."+rest
	} else if rest, ok := strings.CutPrefix(name, "ffn."); ok {
		n.block, name = "ffn.", "mlp."+rest
	} else if strings.HasPrefix(name, "experts.") {
		name = "mlp." + name
	}
	name, known := n.all.apply(name)
	if !known {
		name = canonicalMatrix(name)
	}
	return layerPrefix(i) + name
}

func canonicalMatrix(name string) string {
	parts := hubMatrix.FindStringSubmatch(name)
	if parts == nil {
		return name
	}
	owner, knownOwner := hubOwners[parts[1]]
	expert, projection, suffix := parts[2], hubProjections[parts[3]], hubSuffixes[parts[4]]
	switch {
	case !knownOwner || projection == "" || suffix == "":
	case expert == "":
		return projection + owner + suffix
	case owner == routedOwner:
		return projection + "." + expert + suffix
	}
	return name
}

// spell returns what the folder would call a tensor that it lacks.
func (n *hubNaming) spell(name string) string {
	back := hubNames.inverse().with(n.own.inverse())
	for owner, ownerName := range hubOwners.inverse() {
		for projection, projectionName := range hubProjections.inverse() {
			if module := projection + owner + "."; back[module] == "" {
				back[module] = ownerName + "." + projectionName + "."
			}
		}
	}
	if i, rest, inLayer := cutIndex(name, "blk."); inLayer {
		rest, _ = back.apply(rest)
		return fmt.Sprintf("%slayers.%d.%s", n.root, i, strings.Replace(rest, "mlp.", n.block, 1))
	}
	spelling, known := back.apply(name)
	if !known || name == output {
		return spelling
	}
	return n.root + spelling
}
