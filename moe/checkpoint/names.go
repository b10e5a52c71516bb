package checkpoint

import (
	"maps"
	"slices"
	"strconv"
	"strings"
)

// Tensors go by their canonical names, which are those of llama.cpp's GGUFs, whatever their file
// calls them.
const (
	embedding = "token_embd.weight"
	output    = "output.weight"

	// expertScales is in a layer. llama.cpp counts it as a part of the experts' last matrix.
	expertScales = "exp_scales.weight"
)

// Suffixes of canonical names. The last two are the halves of an MXFP4 matrix on the hub.
const (
	weight = ".weight"
	bias   = ".bias"
	blocks = ".blocks"
	scales = ".scales"
)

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

// A renaming maps names without their layer to canonical ones. An entry that ends in a dot is a
// module, and renames its weight and its bias alike.
type renaming map[string]string

func (r renaming) apply(name string) (string, bool) {
	if renamed, ok := r[name]; ok {
		return renamed, true
	}
	end := strings.LastIndexByte(name, '.') + 1
	if module, ok := r[name[:end]]; ok {
		return module + name[end:], true
	}
	return name, false
}

// with returns r and more, which takes precedence.
func (r renaming) with(more renaming) renaming {
	all := maps.Clone(r)
	maps.Copy(all, more)
	return all
}

// inverse maps canonical names back, each to the first of its spellings in alphabetical order.
func (r renaming) inverse() renaming {
	back := renaming{}
	for _, spelling := range slices.Backward(slices.Sorted(maps.Keys(r))) {
		back[r[spelling]] = spelling
	}
	return back
}
