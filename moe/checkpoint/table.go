package checkpoint

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
)

const (
	embedding = "token_embd.weight"
	output    = "output.weight"
)

// A tensor is one array in a file.
type tensor struct {
	place
	name     string // canonical
	spelling string // as its file names it, for errors
	typ      quant.Type
	packed   bool  // it holds the bytes of MXFP4's blocks or scales, and typ means nothing
	shape    []int // outermost first
	claimed  bool  // by a feed-forward layer
}

func (t *tensor) values() int {
	n := 1
	for _, size := range t.shape {
		n *= size
	}
	return n
}

// A table holds the language model's tensors by canonical name. It is fixed once Open returns.
type table struct {
	layers  int
	byName  map[string]*tensor
	ordered []*tensor // as in the files, so that the same error always comes first
}

func layerPrefix(i int) string { return "blk." + strconv.Itoa(i) + "." }

// cutIndex splits a name of the form prefix, number, dot, rest.
func cutIndex(name, prefix string) (i int, rest string, ok bool) {
	after, prefixed := strings.CutPrefix(name, prefix)
	digits, rest, dotted := strings.Cut(after, ".")
	if !prefixed || !dotted || digits == "" || digits[0] < '0' || digits[0] > '9' {
		return 0, "", false
	}
	i, err := strconv.Atoi(digits)
	return i, rest, err == nil
}

// wants reports whether a tensor is part of the language model. Vision towers, multi-token
// prediction and saved rotary tables are not, and may have any type.
func (t *table) wants(name string) bool {
	if i, rest, ok := cutIndex(name, "blk."); ok {
		return i < t.layers && !strings.HasPrefix(rest, "nextn.") && !strings.Contains(rest, "rotary_emb.") &&
			!strings.HasPrefix(rest, "attn_rot_embd")
	}
	stem, _, _ := strings.Cut(name, ".")
	return slices.Contains([]string{"token_embd", "output_norm", "output", "rope_freqs"}, stem)
}

func (t *table) add(x *tensor) error {
	switch twin := t.byName[x.name]; {
	case twin != nil:
		return errors.Errorf("tensor %q repeats %q of %s", x.spelling, twin.spelling, twin.file.Name())
	case len(t.ordered) == maxTensors:
		return errors.Errorf("the checkpoint has more than the limit of %d tensors", maxTensors)
	case x.values() == 0:
		return nil // as transformers saves a shared expert of width zero
	case t.byName == nil:
		t.byName = map[string]*tensor{}
	}
	t.byName[x.name], t.ordered = x, append(t.ordered, x)
	return nil
}

func (t *table) has(name string) bool { return t.byName[name] != nil }

// rows returns a matrix's outer size, or zero if there is no such matrix.
func (t *table) rows(name string) int {
	if x := t.byName[name]; x != nil && len(x.shape) >= 2 {
		return x.shape[len(x.shape)-2]
	}
	return 0
}

// shaped returns a tensor if it has the given shape. Sizes of 1 do not count, as converters add
// and drop them freely.
func (t *table) shaped(name string, shape ...int) (*tensor, error) {
	x := t.byName[name]
	if x == nil {
		return nil, t.missing(name)
	}
	if !slices.Equal(x.shape, shape) && !slices.Equal(squeeze(x.shape), squeeze(shape)) {
		return nil, errors.Errorf("tensor %q has shape %v, but the configuration calls for %v", x.spelling, x.shape, shape)
	}
	return x, nil
}

func squeeze(shape []int) []int {
	return slices.DeleteFunc(slices.Clone(shape), func(n int) bool { return n == 1 })
}

var indexInName = regexp.MustCompile(`\.\d+\.`)

// missing names an absent tensor as its file would, going by its like in another layer or expert.
func (t *table) missing(name string) error {
	pattern, indices := indexInName.ReplaceAllString(name, ".#."), indexInName.FindAllString(name, -1)
	for _, x := range t.ordered[:min(len(t.ordered), 1<<14)] {
		if indexInName.ReplaceAllString(x.name, ".#.") != pattern || len(indexInName.FindAllString(x.spelling, -1)) != len(indices) {
			continue
		}
		name = indexInName.ReplaceAllStringFunc(x.spelling, func(string) (index string) {
			index, indices = indices[0], indices[1:]
			return index
		})
		break
	}
	return errors.Errorf("tensor %q is missing", name)
}

// checkClaimed refuses a feed-forward tensor that no layer took, since to leave it out would be to
// compute some other model.
func (t *table) checkClaimed() error {
	for _, x := range t.ordered {
		_, rest, inLayer := cutIndex(x.name, "blk.")
		elsewhere := slices.ContainsFunc([]string{"attn_", "ssm_", "ffn_norm.", "self_attn.", "linear_attn."},
			func(prefix string) bool { return strings.HasPrefix(rest, prefix) })
		if !x.claimed && (inLayer && !elsewhere || x.packed) {
			return errors.Errorf("tensor %q has no place in the layer that the configuration describes", x.spelling)
		}
	}
	return nil
}

func unsupportedType(name, typ string) error {
	return fmt.Errorf("tensor %q has type %s, which is %w", name, typ, ErrUnsupported)
}
