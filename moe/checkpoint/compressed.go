package checkpoint

import (
	"fmt"
	"maps"
	"math"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/kernel"
)

// Compressed holds the settings of compressed attention, in which a token sees its window and, beyond that,
// one row for each group of positions. A layer that has the tensors of an [Index] sees only the best groups.
// The last values of a head rotate, and the [Attention] beside it says how in the layers without groups.
type Compressed struct {
	QueryRank                int   // of the vector that queries are made from
	OutputGroups, OutputRank int   // the heads' results form so many groups, each of which is first mapped to that width
	GroupSizes               []int // for each layer; zero if it sees only its window
	Rope                     Rope  // of the layers with groups
}

func compressedAttention(s *settings, _ *table, d *Decoder) {
	a := Attention{Heads: s.size(headCount), KVHeads: 1, Windows: uniformWindows(s)}
	s.sizeUpTo(slidingWindow, math.MaxInt32)
	if n := s.optionalSize(kvHeadCount, 1); n != 1 {
		refuse(s, kvHeadCount, n)
	}
	a.HeadDim = headSize(s, s.size(key{"head_dim", "attention.key_length"}), kernel.MaxHeadDim)
	a.Scale = float32(1 / math.Sqrt(float64(a.HeadDim)))
	c := Compressed{
		QueryRank:    s.size(key{"q_lora_rank", "attention.q_lora_rank"}),
		OutputGroups: s.size(key{"o_groups", "attention.output_group_count"}),
		OutputRank:   s.size(key{"o_lora_rank", "attention.output_lora_rank"}),
		GroupSizes:   groupSizes(s),
	}
	if a.Heads%c.OutputGroups != 0 {
		s.fail(errors.Errorf("the %d attention heads do not form %d equal groups", a.Heads, c.OutputGroups))
	}
	d.Index = Index{
		Heads:   s.sizeUpTo(key{"index_n_heads", "attention.indexer.head_count"}, kernel.MaxSelectHeads),
		HeadDim: headSize(s, s.size(key{"index_head_dim", "attention.indexer.key_length"}), kernel.MaxSparseDim),
		Best:    s.size(key{"index_topk", "attention.indexer.top_k"}),
	}

	count := key{"qk_rope_head_dim", "rope.dimension_count"}
	dims := s.optionalSize(count, a.HeadDim/8)
	if s.isGGUF() {
		s.require(count)
	} else if s.has(ropeShare) {
		dims = int(float64(a.HeadDim) * min(s.required(ropeShare), 2))
	}
	if narrowest := min(a.HeadDim, d.Index.HeadDim); dims < 2 || dims > narrowest || dims%2 != 0 {
		s.fail(errors.Errorf("%d values cannot rotate in couples within a head of %d", dims, narrowest))
		return
	}
	if s.has(ropeKey("main", "")) && s.has(ropeKey("compress", "")) {
		a.Rope, c.Rope = labelledRope(s, "main", dims), labelledRope(s, "compress", dims)
	} else {
		a.Rope, c.Rope = plainRope(s.required(ropeBase), dims), scaledRope(s, key{"compress_rope_theta", "attention.compress_rope_freq_base"}, dims)
	}
	a.Rope.Interleaved, c.Rope.Interleaved = true, true
	d.Attention, d.Compressed = a, c
}

// scaledRope reads a rotation that changes no lengths, as it has to be undone after the attention.
func scaledRope(s *settings, base key, dims int) Rope {
	r := plainRope(s.required(base), dims)
	switch kind := (ropeStyle{}).scaling(s); kind {
	case "default", "none":
	case "linear":
		r.slow(s.required(ropeFactor))
	case "yarn":
		r.applyYaRN(s, s.required(base), s.flag(ropeKey("truncate", "scaling.yarn_truncate"), true))
	default:
		refuse(s, ropeType, fmt.Sprintf("%.64q", kind))
	}
	for _, k := range []key{ropeKey("attention_factor", "scaling.yarn_attn_factor"), ropeKey("", "scaling.attn_factor")} {
		if s.number(k, 1) != 1 {
			refuse(s, k, s.number(k, 1))
		}
	}
	return r
}

// labelledRope is scaledRope for one of the rotations that transformers writes within rope_parameters.
func labelledRope(s *settings, label string, dims int) Rope {
	config, _ := s.values.(object)
	hoisted := maps.Clone(config)
	for name := range config {
		if inner, ok := strings.CutPrefix(name, "rope_parameters."+label+"."); ok {
			hoisted["rope_parameters."+inner] = config.entry(name)
		}
	}
	hoisted.respell()
	own := (&settings{values: hoisted}).reader()
	if own.word(ropeType, "") == "yarn" {
		own.require(ropeKey("attention_factor", "")) // which is otherwise more than one
	}
	r := scaledRope(own, ropeBase, dims)
	s.fail(own.err)
	return r
}

// groupSizes reads DeepSeek's list of sizes, or else transformers' kinds of layer.
func groupSizes(s *settings) []int {
	const sparse, heavy, largest = "compressed_sparse_attention", "heavily_compressed_attention", 1 << 16
	k := key{"compress_ratios", "attention.compress_ratios"}
	var sizes []int
	if kinds := (key{hub: "layer_types"}); s.has(kinds) {
		k = kinds
		rates := map[string]int{"sliding_attention": 0, sparse: 4, heavy: 128}
		if config, _ := s.values.(object); config.Has("compress_rates") {
			stated, err := decode[map[string]int](config, "compress_rates", "a size for each kind of layer")
			s.fail(err)
			maps.Copy(rates, stated)
		}
		for _, kind := range s.words(k) {
			size, known := rates[kind]
			if sizes = append(sizes, size); !known {
				refuse(s, k, fmt.Sprintf("%.64q", kind))
			}
		}
	} else {
		s.require(k)
		sizes = s.integers(k)
	}
	if len(sizes) < s.layers() {
		s.fail(errors.Errorf("%s has %d entries for %d layers", s.spell(k), len(sizes), s.layers()))
		return nil
	}
	if blocks := s.size(layerCount); blocks > s.layers() && len(sizes) > blocks { // its last layer would be taken for one that predicts
		s.fail(errors.Wrapf(ErrUnsupported, "%s leaves out the layers of %s", s.spell(layerCount), s.spell(predictionLayers)))
	}
	for _, size := range sizes {
		if size < 0 || size > largest {
			s.fail(errors.Errorf("%s gives groups of %d, but they must be of 0 to %d positions", s.spell(k), size, largest))
		}
	}
	return sizes[:s.layers()]
}
