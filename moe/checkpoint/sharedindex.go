package checkpoint

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/kernel"
)

var sharedIndexNames = renaming{
	"self_attn.indexer.wq_b.": "indexer.attn_q_b.", "self_attn.indexer.wk.": "indexer.attn_k.",
	"self_attn.indexer.k_norm.": "indexer.k_norm.", "self_attn.indexer.weights_proj.": "indexer.proj.",
}

var indexTypes = key{"indexer_types", "attention.indexer.types"}

// sharedIndex gives a decoder with latent attention an index whose queries come from the attention's.
func sharedIndex(s *settings, t *table, d *Decoder, groupSize int) {
	topK := key{"index_topk", "attention.indexer.top_k"}
	budget := s.size(topK)
	if budget%groupSize != 0 {
		s.fail(errors.Errorf("%s is %d, which is no multiple of the group size, %d", s.spell(topK), budget, groupSize))
	}
	d.Latent.QueryRank = s.size(queryRank)
	d.Index = Index{
		Heads:     s.sizeUpTo(key{"index_n_heads", "attention.indexer.head_count"}, kernel.MaxSelectHeads),
		HeadDim:   headSize(s, s.size(key{"index_head_dim", "attention.indexer.key_length"}), kernel.MaxSparseDim),
		GroupSize: groupSize, Best: budget / groupSize,
	}
	if d.Attention.HeadDim > d.Index.HeadDim {
		s.fail(errors.Errorf("%d values cannot rotate within the index's heads of %d", d.Attention.HeadDim, d.Index.HeadDim))
	}
	own := ownIndexes(s, t)
	if len(own) < t.layers {
		s.fail(errors.Errorf("%s has %d entries for %d layers", s.spell(indexTypes), len(own), t.layers))
		return
	}
	for i := range t.layers {
		attends := !t.has(layerPrefix(i) + "ssm_a")
		if d.OwnIndex = append(d.OwnIndex, attends && own[i]); attends && !slices.Contains(d.OwnIndex, true) {
			s.fail(errors.Errorf("by %s, layer %d shares an index, but no layer before it has one", s.spell(indexTypes), i))
		}
	}
}

// ownIndexes reports of each layer whether it has an index of its own.
func ownIndexes(s *settings, t *table) []bool {
	if m, ok := s.values.(gguf.Metadata); ok {
		return get(s, indexTypes, unstatedIndexes(s, t), m.Bools)
	}
	k := indexTypes
	if !s.has(k) {
		k = key{hub: "index_topk_pattern"}
	}
	if !s.has(k) {
		return periodic(t.layers, s.optionalSize(key{hub: "index_topk_freq"}, 1), s.integer(key{hub: "index_skip_topk_offset"}, 2, maxSize))
	}
	letters, err := s.values.String(k.hub)
	types := strings.Split(letters, "")
	if err != nil {
		types = s.words(k)
	}
	own := make([]bool, len(types))
	for i, kind := range types {
		if own[i] = kind == "full" || kind == "F"; !own[i] && kind != "shared" && kind != "S" {
			refuse(s, k, fmt.Sprintf("%.64q", kind))
		}
	}
	return own
}

// unstatedIndexes is ownIndexes for a GGUF that does not say. Its tensors tell, unless every layer has them
// in a model of GLM-5.2's depth and context: those of the layers that share are then only copies.
func unstatedIndexes(s *settings, t *table) []bool {
	own := make([]bool, t.layers)
	for i := range own {
		own[i] = t.has(layerPrefix(i) + "indexer.attn_k.weight")
	}
	if t.layers == 78 && s.integer(contextLength, 0, math.MaxInt32) == 1<<20 && !slices.Contains(own, false) {
		return periodic(t.layers, 4, 3)
	}
	return own
}

// periodic gives an index to the first few layers, and from then on to the last of each period.
func periodic(layers, period, first int) []bool {
	own := make([]bool, layers)
	for i := range own {
		own[i] = max(i+1-first, 0)%period == 0
	}
	return own
}
