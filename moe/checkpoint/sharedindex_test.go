package checkpoint

import (
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/format/gguf"
)

func TestAGGUFOfGLM52SharesIndexesWithoutSayingSo(t *testing.T) {
	all := &table{layers: 78, byName: map[string]*tensor{}}
	for i := range all.layers {
		all.byName[layerPrefix(i)+"indexer.attn_k.weight"] = &tensor{}
	}
	for context, want := range map[int][]bool{
		202752:  slices.Repeat([]bool{true}, 78),
		1 << 20: append([]bool{true, true}, slices.Repeat([]bool{true, false, false, false}, 19)...),
	} {
		s := &settings{values: gguf.Metadata{"glm-dsa.context_length": gguf.Uint(context)}, arch: "glm-dsa"}
		if got := ownIndexes(s.reader(), all); !slices.Equal(got, want) {
			t.Errorf("with a context of %d, the layers with an index are %v, want %v", context, got, want)
		}
	}
}
