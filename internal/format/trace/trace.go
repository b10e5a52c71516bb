// Package trace writes and reads records of which experts a model chose.
//
// A trace is gzipped text: a line "# model=NAME layers=L experts=E topk=K", then a line of L×K
// expert ids for each token, layer 0 first, with an empty line between sequences.
package trace

import (
	"slices"

	"github.com/pkg/errors"
)

// These limits bound what reading or replaying a trace allocates, whatever its header claims.
const (
	MaxLayers  = 1 << 10
	MaxExperts = 1 << 12
	MaxTopK    = 1 << 7
	maxName    = 256
	maxLine    = 1 << 20 // holds MaxLayers × MaxTopK ids
)

// A Header describes the model that a trace was recorded from.
type Header struct {
	Model                 string
	Layers, Experts, TopK int
}

func (h Header) check() error {
	switch {
	case h.Layers < 1 || h.Layers > MaxLayers:
		return errors.Errorf("a trace has 1 to %d layers, not %d", MaxLayers, h.Layers)
	case h.Experts < 1 || h.Experts > MaxExperts:
		return errors.Errorf("a trace has 1 to %d experts a layer, not %d", MaxExperts, h.Experts)
	case h.TopK < 1 || h.TopK > min(h.Experts, MaxTopK):
		return errors.Errorf("a token of this trace can choose 1 to %d experts, not %d", min(h.Experts, MaxTopK), h.TopK)
	}
	return nil
}

// checkToken requires TopK distinct, valid experts for each layer.
func (h Header) checkToken(ids []int32) error {
	if len(ids) != h.Layers*h.TopK {
		return errors.Errorf("a token has %d ids, where %d layers of top-%d need %d", len(ids), h.Layers, h.TopK, h.Layers*h.TopK)
	}
	for i, id := range ids {
		layer := i / h.TopK
		if id < 0 || int(id) >= h.Experts {
			return errors.Errorf("layer %d chooses expert %d, but has only %d", layer, id, h.Experts)
		}
		if slices.Contains(ids[layer*h.TopK:i], id) {
			return errors.Errorf("layer %d chooses expert %d twice", layer, id)
		}
	}
	return nil
}
