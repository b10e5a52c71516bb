package llm_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"hash/crc32"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/ops"
)

// syntheticTensor makes random BF16 weights from a tensor's name, as testdata/make.py does.
func syntheticTensor(name string, shape []int) variant.Tensor {
	const odd = 0x9E3779B97F4A7C15
	scale, offset, n := 0.5, 0.0, 1
	if len(shape) > 1 {
		scale = 2 / math.Sqrt(float64(shape[len(shape)-1]))
	} else if strings.HasSuffix(name, "norm.weight") {
		offset = 1
	}
	for _, size := range shape {
		n *= size
	}
	seed, data := uint64(crc32.ChecksumIEEE([]byte(name))), make([]byte, 0, 2*n)
	for i := range uint64(n) {
		x := (seed + i) * odd
		value := float64(int64((x^x>>32)*odd)>>48)/32768*scale + offset
		data = binary.LittleEndian.AppendUint16(data, uint16(math.Float32bits(float32(value))>>16))
	}
	return variant.Tensor{Type: quant.BF16, Shape: shape, Data: data}
}

func TestOtherSizesAndOptionsMatchTransformers(t *testing.T) {
	lines, err := os.ReadFile("testdata/options.jsonl")
	check(t, err)
	for line := range bytes.Lines(lines) {
		var c struct {
			Name     string
			Config   map[string]any
			Shapes   map[string][]int
			Integers map[string][]int64
			IDs      []int
			Logits   []float32
		}
		check(t, json.Unmarshal(line, &c))
		t.Run(c.Name, func(t *testing.T) {
			v := variant.Hub(t, "olmoe")
			v.Config, v.Tensors = c.Config, map[string]variant.Tensor{}
			for name, shape := range c.Shapes {
				v.Tensors[name] = syntheticTensor(name, shape)
			}
			for name, values := range c.Integers {
				shape := c.Shapes[name]
				if shape == nil {
					shape = []int{len(values)}
				}
				v.Tensors[name] = variant.Tensor{DType: safetensors.I64, Shape: shape, Data: must(binary.Append(nil, binary.LittleEndian, values))}
			}
			path := v.Save()
			devicetest.Each(t, func(t *testing.T, dev device.Device) {
				m, exact := load(t, path, ops.Device(dev), ops.ExpertShare(0.25)), dev.Info().Kind == device.CPU
				mustMatch(t, whole(t, m, c.IDs), c.Logits, m.Vocabulary(), c.Name, exact)
				mustMatch(t, stepwise(t, sequence(t, m), c.IDs), c.Logits, m.Vocabulary(), c.Name, exact)
			})
		})
	}
}

func TestWideAttentionShortensTheChunk(t *testing.T) {
	const hidden, headDim = 64, 64
	for heads, want := range map[int]int{256: 4096, 512: 2048} {
		v := variant.Hub(t, "qwen3_moe")
		v.Config["num_hidden_layers"], v.Config["num_attention_heads"] = 1, heads
		for name, shape := range map[string][]int{"q": {heads * headDim, hidden}, "o": {hidden, heads * headDim}} {
			v.Tensors["model.layers.0.self_attn."+name+"_proj.weight"] = variant.Floats(make([]float32, heads*headDim*hidden), shape...)
		}
		if got := load(t, v.Save(), onCPU).ChunkTokens(); got != want {
			t.Errorf("%d heads have chunks of %d tokens, want %d", heads, got, want)
		}
	}
}
