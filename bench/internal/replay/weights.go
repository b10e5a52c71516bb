package replay

import (
	"bytes"
	"encoding/binary"
	"io"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/quant"
)

func ones(w io.Writer, t gguf.Tensor) error {
	return binary.Write(w, binary.LittleEndian, slices.Repeat([]float32{1}, t.Shape[0]))
}

// router ranks each token's experts as the trace lists them. Once normalised, a spike is √Hidden
// tall, so their logits lie between 5 and 10, and the others' are near zero.
func (m *model) router(layer int) content {
	return func(w io.Writer, _ gguf.Tensor) error {
		weights := make([]float32, m.Experts*m.Hidden)
		for token := range m.Tokens() {
			for rank, expert := range m.Chosen(token, layer) {
				logit := 10 - 5*float64(rank)/float64(m.TopK)
				weights[int(expert)*m.Hidden+token] = float32(logit / math.Sqrt(float64(m.Hidden)))
			}
		}
		return binary.Write(w, binary.LittleEndian, weights)
	}
}

// embedding's spikes are thousands of times what the random layers add to a feature.
func (m *model) embedding(w io.Writer, t gguf.Tensor) error {
	return m.spikes(w, t, func(token int) int { return token }, func(block []byte, i int) {
		binary.LittleEndian.PutUint16(block, quant.ToHalf(1<<15)) // the scale; the minimum stays zero
		copy(block[4:], []byte{1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, 1})
		block[16+i/64*32+i%32] = 15 << (i / 32 % 2 * 4)
	})
}

// head's spikes are many times the largest of its random weights.
func (m *model) head(w io.Writer, t gguf.Tensor) error {
	before := func(token int) int { return (token + m.Tokens() - 1) % m.Tokens() }
	return m.spikes(w, t, before, func(block []byte, i int) {
		block[i/128*64+i%64] = 15 << (i / 64 % 2 * 4)
		copy(block[128:], bytes.Repeat([]byte{0b10_10_10_10}, 64)) // levels count from 32
		block[192+i/16] = 1
		binary.LittleEndian.PutUint16(block[208:], quant.ToHalf(0.25))
	})
}

// spikes writes a matrix with a row for each id. Those of the trace's tokens are zero but for one
// feature, which raise sets in a cleared block. The rest are random.
func (m *model) spikes(w io.Writer, t gguf.Tensor, feature func(token int) int, raise func(block []byte, i int)) error {
	row := quant.Size(t.Type, m.Hidden)
	rows := make([]byte, m.Tokens()*row)
	for token := range m.Tokens() {
		at := feature(token)
		raise(rows[token*row+quant.Size(t.Type, at):], at%blockValues)
	}
	if _, err := w.Write(rows); err != nil {
		return err
	}
	return m.noise.write(w, t.Type, t.Size()-int64(len(rows)))
}

// noise writes random weights. They are stretches of one stock for each type, since drawing
// gigabytes would take longer than writing them.
type noise struct {
	rng    *rand.Rand
	stocks map[quant.Type][]byte
}

const stockBlocks = 1 << 14

func newNoise() noise {
	n := noise{rand.New(rand.NewPCG(1, 0)), map[quant.Type][]byte{}}
	for _, t := range []quant.Type{quant.Q4_K, quant.Q6_K} {
		n.stocks[t] = quant.Random(t, stockBlocks*blockValues, n.rng)
	}
	return n
}

func (n noise) tensor(w io.Writer, t gguf.Tensor) error { return n.write(w, t.Type, t.Size()) }

func (n noise) write(w io.Writer, t quant.Type, size int64) error {
	for size > 0 {
		stretch := n.stocks[t][quant.Size(t, n.rng.IntN(stockBlocks)*blockValues):]
		written, err := w.Write(stretch[:min(size, int64(len(stretch)))])
		if err != nil {
			return err
		}
		size -= int64(written)
	}
	return nil
}
