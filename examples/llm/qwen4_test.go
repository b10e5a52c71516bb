package llm_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
)

const (
	ggufTable = "per_layer_token_embd.weight"
	hubTable  = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding."
)

func TestTheTableOfNGramsStaysInItsFile(t *testing.T) {
	long := variant.GGUF(t, "qwen4_exp")
	long.Tensors[ggufTable] = variant.Floats(append(long.Tensors[ggufTable].Values(), make([]float32, 8<<16)...), 192+1<<16, 8)
	path := long.Save()
	describe := func(path string) int {
		rt, ckpt := start(t, path, onCPU)
		return must(llm.Describe(rt, ckpt, llm.Options{})).DenseBytes
	}
	if got, want := describe(path), describe(ggufOf(t, "qwen4_exp")); got != want {
		t.Errorf("a longer table makes the dense weights %d bytes, not %d", got, want)
	}

	s := sequence(t, load(t, path, onCPU, resident))
	next(t, s, prompt...)
	f := must(os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0))
	must(f.WriteString("more"))
	check(t, f.Close())
	_, err := s.Append(t.Context(), prompt[:1])
	if reference.Refused(t, err, ggufTable); !slices.Equal(s.IDs(), prompt) {
		t.Errorf("the failed step left %v", s.IDs())
	}
}

func TestTheTableOfNGramsMayBeFP8WithOneScale(t *testing.T) {
	const rows, width = 192, 32
	codes, values := make([]byte, rows*width), make([]float32, rows*width)
	for i := range codes {
		codes[i] = byte(i*i/7) &^ 0x40
		values[i] = quant.FromE4M3(codes[i]) / 4
	}
	model := func(tables map[string]variant.Tensor) *variant.Model {
		m := variant.Hub(t, "qwen4_exp")
		for name, x := range m.Tensors {
			if strings.HasPrefix(name, hubTable) {
				delete(m.Tensors, name)
			} else if strings.HasSuffix(name, "ple.key_proj.weight") || strings.HasSuffix(name, "ple.value_proj.weight") {
				m.Tensors[name] = syntheticTensor(name, []int{x.Shape[0], 4 * width})
			}
		}
		for name, x := range tables {
			m.Tensors[hubTable+name] = x
		}
		return m
	}
	tables := map[string]variant.Tensor{"weight_scale": variant.Floats([]float32{0.25}, 1)}
	for i := range 2 {
		tables[fmt.Sprintf("shard_%d.weight", i)] = variant.Tensor{DType: safetensors.E4M3, Shape: []int{rows / 2, width}, Data: codes[i*len(codes)/2:][:len(codes)/2]}
	}
	small, plain := model(tables), model(map[string]variant.Tensor{"weight": variant.Floats(values, rows, width)})
	small.Config["quantization_config"] = map[string]any{"quant_method": "fp8"}
	if !sameBits(logitsOf(t, small.Save()), logitsOf(t, plain.Save())) {
		t.Error("the logits differ")
	}
}

func TestAQwen4WhosePartsDisagreeIsRefused(t *testing.T) {
	annotated := func(key string, values ...int) string {
		m := variant.GGUF(t, "qwen4_exp")
		m.Metadata["qwen4exp."+key] = gguf.List(values, gguf.Int)
		return m.Save()
	}
	short := variant.Hub(t, "qwen4_exp")
	short.Take(hubTable + "shard_2.weight")
	for path, phrase := range map[string]string{
		short.Save(): "the table has 96",
		annotated("ple.head_vocab_sizes", 41, 43, 0, 53): "head 2",
		annotated("ple.head_offsets", 0, 41, 84):         "3 offsets",
		annotated("attention.compress_ratios", 0, 0, 3):  "compress_ratios",
		annotated("ple.layer_multipliers", 7):            "1 multipliers",
		annotated("ple.layers", 2):                       "blk.2.ple_key.weight",
	} {
		rt, ckpt := start(t, path, onCPU)
		_, err := llm.Load(rt, ckpt, llm.Options{})
		reference.Refused(t, err, phrase)
	}
}
