package checkpoint

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
)

// A GGUF has one table of n-grams, and its hash among the settings. A folder has both in the layer.
const (
	ggufNGrams = "per_layer_token_embd."
	hubNGrams  = "ple.ple_embedding."
)

// NGrams is a table of embeddings for the last few tokens, which is far too large to load. Each head hashes an
// n-gram to one of its own rows. It is safe for concurrent use.
type NGrams struct {
	// Multipliers has one for each token of the longest n-gram, the latest first. An n-gram's hash is the
	// exclusive or of the products.
	Multipliers []int
	// Heads has equally many for each length of n-gram, from two up.
	Heads    []NGramHead
	End      int // the token that no n-gram reaches back past, and that pads those that would
	RowWidth int
	Taps     int // of the convolution that follows

	shards []*tensor
	starts []int // the first row of each
	scale  float32
}

// An NGramHead is some consecutive rows of [NGrams].
type NGramHead struct{ First, Rows int }

// NGrams returns the table of one of the [Decoder.NGramLayers], without reading its rows.
func (c *Checkpoint) NGrams(layer int) (*NGrams, error) {
	s, t := c.settings.reader(), &c.tensors
	if !slices.Contains(nGramLayers(s), layer) {
		return nil, errors.Errorf("layer %d has no table of n-grams", layer)
	}
	const mostTaps, longest = 32, 32
	prefix := layerPrefix(layer) + hubNGrams
	list := func(hub, gguf string) []int {
		if k := (key{gguf: gguf}); s.isGGUF() {
			s.require(k)
			return s.integers(k)
		}
		values, err := t.integers(prefix + hub)
		s.fail(err)
		return values
	}
	n := &NGrams{Multipliers: list("layer_multipliers", "ple.layer_multipliers"), Taps: s.sizeUpTo(key{"ple_conv_kernel_size", "ple.conv_kernel"}, mostTaps)}
	firsts, sizes := list("ngram_heads_offsets", "ple.head_offsets"), list("ngram_heads_vocab_sizes", "ple.head_vocab_sizes")
	end := key{"eos_token_id", "ple.eos_token_id"}
	s.require(end)
	n.End = append(s.integers(end), 0)[0]
	order := len(n.Multipliers)
	if order < 2 || order > longest || n.Taps < 2 || len(sizes) == 0 || len(sizes)%(order-1) != 0 || len(firsts) != len(sizes) {
		s.fail(errors.Errorf("the n-grams' %d multipliers, %d offsets, %d sizes and %d taps do not go together", order, len(firsts), len(sizes), n.Taps))
	}
	stem, scale := prefix+"ngram_embedding.", "weight_scale"
	if s.isGGUF() {
		stem, scale = ggufNGrams, "scale"
	}
	rows, err := n.findRows(t, stem)
	if err = cmp.Or(s.err, err, n.findScale(t, stem+scale)); err != nil {
		return nil, err
	}
	for i, size := range sizes {
		if size < 1 || firsts[i] < 0 || firsts[i] > rows-size {
			return nil, errors.Errorf("head %d of the n-grams has %d rows from %d on, but the table has %d", i, size, firsts[i], rows)
		}
		n.Heads = append(n.Heads, NGramHead{firsts[i], size})
	}
	return n, nil
}

// findRows finds the table, whole or in shards, and returns its length.
func (n *NGrams) findRows(t *table, stem string) (rows int, err error) {
	shard := func(i int) string { return stem + "shard_" + strconv.Itoa(i) + weight }
	if whole := t.byName[stem+"weight"]; whole != nil {
		n.shards = []*tensor{whole}
	} else {
		for i := 0; t.has(shard(i)); i++ {
			n.shards = append(n.shards, t.byName[shard(i)])
		}
	}
	if len(n.shards) == 0 {
		return 0, t.missing(stem + "weight")
	}
	_, n.RowWidth = t.sizes(n.shards[0].name)
	for _, x := range n.shards {
		if len(x.shape) != 2 || x.shape[1] != n.RowWidth || x.integer || x.packed || n.RowWidth%quant.BlockValues(x.typ) != 0 {
			return 0, errors.Errorf("tensor %q of shape %v is not rows of %d values in whole %v blocks", x.spelling, x.shape, n.RowWidth, x.typ)
		}
		n.starts, rows = append(n.starts, rows), rows+x.shape[0]
	}
	return rows, nil
}

// findScale reads the one factor that a table in FP8 has.
func (n *NGrams) findScale(t *table, name string) error {
	if n.scale = 1; !t.has(name) {
		return nil
	}
	x, shapeErr := t.shaped(name, 1)
	values, err := x.floats()
	if len(values) == 1 {
		n.scale = values[0]
	}
	return cmp.Or(shapeErr, err)
}

// ReadRow reads one row from the checkpoint's files, to the start of dst.
func (n *NGrams) ReadRow(dst []float32, row int) error {
	i, found := slices.BinarySearch(n.starts, row)
	if !found {
		i--
	}
	if i < 0 || row-n.starts[i] >= n.shards[i].shape[0] || len(dst) < n.RowWidth {
		return errors.Errorf("cannot read row %d of the n-grams to %d values", row, len(dst))
	}
	x := n.shards[i]
	raw, buffer := borrow(quant.Size(x.typ, n.RowWidth))
	defer buffers.Put(buffer)
	if _, err := x.ReadAt(raw, int64(row-n.starts[i])*int64(len(raw))); err != nil {
		return errors.Wrapf(err, "tensor %q", x.spelling)
	}
	quant.Decode(x.typ, dst[:n.RowWidth], raw)
	for i := range n.RowWidth {
		dst[i] *= n.scale
	}
	return nil
}

// claimNGrams keeps the tables of the given layers from counting among the dense weights.
func (t *table) claimNGrams(layers []int) {
	for _, x := range t.ordered {
		i, rest, inLayer := cutIndex(x.name, "blk.")
		if inLayer && strings.HasPrefix(rest, hubNGrams) && slices.Contains(layers, i) || len(layers) > 0 && strings.HasPrefix(x.name, ggufNGrams) {
			x.claimed = true
		}
	}
}

// integers reads a short list.
func (t *table) integers(name string) ([]int, error) {
	x := t.byName[name]
	if x == nil {
		return nil, t.missing(name)
	}
	if !x.integer || x.values() > math.MaxUint16 {
		return nil, errors.Errorf("tensor %q is not a short list of I64", x.spelling)
	}
	return x.ints()
}
