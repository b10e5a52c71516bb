package checkpoint

import (
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
)

// expertTable is in a layer whose experts depend on the token's id alone.
const expertTable = "ffn_gate_tid2eid.weight"

func (t *table) claimExpertTable(layer, topK int) error {
	tokens, _ := t.sizes(embedding)
	x, err := t.shaped(layerPrefix(layer)+expertTable, tokens, topK)
	switch selectionBias := layerPrefix(layer) + "exp_probs_b.bias"; {
	case err != nil:
		return err
	case !x.integer:
		return errors.Errorf("tensor %q must hold integers", x.spelling)
	case t.has(selectionBias):
		return errors.Errorf("tensor %q has no place in a layer whose experts a table chooses", t.spell(selectionBias))
	}
	x.claimed = true
	return nil
}

// HasExpertTable reports whether a layer's experts depend on the token's id alone. Its router then only weights
// them, and so is no part of the [Checkpoint.Layer], but among the [Checkpoint.Weights].
func (c *Checkpoint) HasExpertTable(layer int) bool { return c.Has(layerPrefix(layer) + expertTable) }

// ExpertTable reads the table of such a layer: a row for each token of the vocabulary, with the numbers of its
// experts.
func (c *Checkpoint) ExpertTable(layer int) (moe.Matrix, error) {
	if !c.HasExpertTable(layer) {
		return moe.Matrix{}, errors.Errorf("layer %d has no table of experts", layer)
	}
	x, l := c.tensors.byName[layerPrefix(layer)+expertTable], c.layers[layer]
	ids, err := x.ints()
	if err != nil {
		return moe.Matrix{}, err
	}
	values, k := make([]float32, len(ids)), l.Router.TopK
	for i, id := range ids {
		if id < 0 || id >= l.Experts || slices.Contains(ids[i-i%k:i], id) {
			return moe.Matrix{}, errors.Errorf("tensor %q gives token %d the experts %v, which are not %d different ones of %d",
				x.spelling, i/k, ids[i-i%k:][:k], k, l.Experts)
		}
		values[i] = float32(id)
	}
	return moe.NewMatrix(len(ids)/k, k, values)
}
