package checkpoint

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
)

// An encoding is how a tensor's values are stored.
type encoding struct {
	typ      quant.Type
	packed   bool // it holds the bytes of MXFP4's blocks or scales, and typ means nothing
	double   bool // it holds float64, which is read as typ
	integer  bool // it holds int64, and typ means nothing
	narrow   bool // those are int32
	hubOrder bool // it holds whole MXFP4 blocks, whose codes are in the hub's order
}

// A tensor is one array in a file.
type tensor struct {
	place
	encoding
	name     string // canonical
	spelling string // as its file names it, for errors
	shape    []int  // outermost first
	claimed  bool   // by a feed-forward layer
}

func (t *tensor) values() int {
	n := 1
	for _, size := range t.shape {
		n *= size
	}
	return n
}

// usage returns the type that a tensor's weights are held in, and their bytes.
func (t *tensor) usage() (quant.Type, int) {
	switch j, n := t.joined, t.values(); {
	case t.packed:
		return quant.MXFP4, n
	case j != nil && j.apart:
		return j.typ, quant.Size(j.typ, n) + n/(j.rows*j.cols)*quant.ScalesSize(j.typ, j.rows, j.cols)
	default:
		return t.typ, quant.Size(t.typ, n)
	}
}

// A table holds the language model's tensors by canonical name. It is fixed once Open returns.
type table struct {
	layers  int
	byName  map[string]*tensor
	ordered []*tensor // as in the files, so that the same error always comes first

	// These only make errors clearer.
	naming  *hubNaming // of a folder
	ignored []string   // the tensors that are not wanted, as spelled
	assumed []string   // the sizes that a config.json leaves to transformers' defaults
}

// wants reports whether a tensor is part of the language model. Vision towers, multi-token
// prediction and saved rotary tables are not, and may have any type.
func (t *table) wants(name string) bool {
	if i, rest, ok := cutIndex(name, "blk."); ok {
		return i < t.layers && !strings.Contains(rest, "rotary_emb.") && !strings.HasPrefix(rest, "attn_rot_embd")
	}
	stem, _, _ := strings.Cut(name, ".")
	return slices.Contains([]string{"token_embd", "output_norm", "output", "rope_freqs", "per_layer_token_embd"}, stem) ||
		strings.HasPrefix(stem, "output_hc_")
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

func (t *table) ignore(spelling string) {
	const most = 1 << 14
	if len(t.ignored) < most {
		t.ignored = append(t.ignored, spelling)
	}
}

func (t *table) has(name string) bool { return t.byName[name] != nil }

// rename gives a tensor another canonical name.
func (t *table) rename(x *tensor, name string) {
	delete(t.byName, x.name)
	x.name, t.byName[name] = name, x
}

// sizes returns a matrix's rows and columns, or zeros if there is no such matrix.
func (t *table) sizes(name string) (rows, cols int) {
	if x := t.byName[name]; x != nil && len(x.shape) >= 2 {
		return min(x.shape[len(x.shape)-2], maxSize), min(x.shape[len(x.shape)-1], maxSize)
	}
	return 0, 0
}

// layerSizes is sizes, in the first layer that has the matrix.
func (t *table) layerSizes(name string) (rows, cols int) {
	for i := 0; i < t.layers && rows == 0; i++ {
		rows, cols = t.sizes(layerPrefix(i) + name)
	}
	return rows, cols
}

// shaped returns a tensor if it has the given shape. Sizes of 1 do not count, as converters add
// and drop them freely.
func (t *table) shaped(name string, shape ...int) (*tensor, error) {
	x := t.byName[name]
	if x == nil {
		return nil, t.missing(name)
	}
	if !slices.Equal(x.shape, shape) && !slices.Equal(squeeze(x.shape), squeeze(shape)) {
		var lacking string
		if len(t.assumed) > 0 {
			lacking = ", which lacks " + strings.Join(t.assumed, " and ") + ","
		}
		return nil, errors.Errorf("tensor %q has shape %v, but the configuration%s calls for %v", x.spelling, x.shape, lacking, shape)
	}
	return x, nil
}

func squeeze(shape []int) []int {
	return slices.DeleteFunc(slices.Clone(shape), func(n int) bool { return n == 1 })
}

var indexInName = regexp.MustCompile(`\.\d+\.`)

// spell returns a tensor's name as its file has it or, if it is absent, would have it: best by its
// like in another layer or expert.
func (t *table) spell(name string) string {
	if x := t.byName[name]; x != nil {
		return x.spelling
	}
	pattern, indices := indexInName.ReplaceAllString(name, ".#."), indexInName.FindAllString(name, -1)
	for _, x := range t.ordered[:min(len(t.ordered), 1<<14)] {
		if indexInName.ReplaceAllString(x.name, ".#.") != pattern || len(indexInName.FindAllString(x.spelling, -1)) != len(indices) {
			continue
		}
		return indexInName.ReplaceAllStringFunc(x.spelling, func(string) (index string) {
			index, indices = indices[0], indices[1:]
			return index
		})
	}
	if t.naming != nil {
		return t.naming.spell(name)
	}
	return name
}

// missing names an absent tensor, and one that the file may have in its place: of the same module,
// under a name that is not known.
func (t *table) missing(name string) error {
	spelling := t.spell(name)
	module := strings.TrimSuffix(hubRoot.ReplaceAllString(spelling, ""), "weight")
	names := slices.Clone(t.ignored)
	for _, x := range t.ordered {
		names = append(names, x.spelling)
	}
	i := slices.IndexFunc(names, func(other string) bool {
		return len(t.ordered) == 0 || strings.HasPrefix(name, "blk.") && strings.Contains(other, module) && strings.HasSuffix(other, weight)
	})
	if i < 0 {
		return errors.Errorf("tensor %q is missing", spelling)
	}
	return errors.Errorf("tensor %q is missing, and the file has %q", spelling, names[i])
}

// checkClaimed refuses a feed-forward tensor that no layer took, since to leave it out would be to
// compute some other model.
func (t *table) checkClaimed(decoderParts []string) error {
	decoderParts = append([]string{"attn_", "ssm_", "ffn_norm.", "self_attn.", "linear_attn."}, decoderParts...)
	for _, x := range t.ordered {
		_, rest, inLayer := cutIndex(x.name, "blk.")
		elsewhere := slices.ContainsFunc(decoderParts, func(prefix string) bool { return strings.HasPrefix(rest, prefix) })
		if !x.claimed && (inLayer && !elsewhere || x.packed) {
			return errors.Errorf("tensor %q has no place in the layer that the configuration describes", x.spelling)
		}
	}
	return nil
}

func unsupportedType(name, typ string) error {
	return fmt.Errorf("tensor %q has type %s, which is %w", name, typ, ErrUnsupported)
}
