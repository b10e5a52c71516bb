package safetensors

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"

	"github.com/pkg/errors"
)

// Limits on an [Index]. That of Qwen3.8-2.4T in FP8 names some 290,000 tensors, in about 26 MiB.
const (
	MaxIndexBytes   = 64 << 20
	maxIndexTensors = 3 << 17
)

// An Index is the model.safetensors.index.json of a model that is in several files.
type Index struct {
	Homes homes `json:"weight_map"`
}

// homes has the file of each tensor.
type homes map[string]string

// UnmarshalJSON counts first, since entries cost far more than their bytes.
func (h *homes) UnmarshalJSON(text []byte) error {
	if bytes.Count(text, []byte(":")) > maxIndexTensors {
		return errors.Errorf("it names more than the limit of %d tensors", maxIndexTensors)
	}
	return json.Unmarshal(text, (*map[string]string)(h))
}

// Shards returns the files that the index names, in order.
func (x Index) Shards() []string { return slices.Compact(slices.Sorted(maps.Values(x.Homes))) }
