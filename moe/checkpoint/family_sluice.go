package checkpoint

import (
	"encoding/binary"
	"fmt"
	"io"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/moe/internal/saved"
)

// sluice is what package train saves: layers alone, each with settings of its own.
var sluice = family{name: saved.ModelType, defaults: `{}`, layers: savedLayers}

func savedLayers(s *settings, t *table) []blueprint {
	c := saved.Config{Version: s.integer(key{hub: "format_version"}, 0, maxSize), Hidden: s.size(hiddenSize), LayerCount: t.layers}
	err := saved.CheckVersion(c.Version)
	if c.Version > saved.Version {
		err = fmt.Errorf("%w: %w", ErrUnsupported, err)
	}
	s.fail(err)

	config, _ := s.values.(object)
	c.Layers, err = decode[[]saved.Layer](config, "layers", "a list of layers")
	s.fail(err)
	layers, err := c.Blueprints()
	if s.fail(err); s.err == nil && len(t.ordered) > 0 {
		s.fail(t.completeSave(t.ordered[0].file, c))
	}

	blueprints := make([]blueprint, len(layers))
	for i, l := range layers {
		blueprints[i] = blueprint{
			Layer: l, gatedShared: c.Layers[i].SharedGate, routerless: !t.has(layerPrefix(i) + "ffn_gate_inp.weight"),
			scaled: t.has(layerPrefix(i) + expertScales),
		}
	}
	return blueprints
}

// completeSave holds a save's weights to their checksums, and adds the tensors that were saved beside
// its layers. Their names are the trainer's own, and are not translated.
func (t *table) completeSave(f *file, c saved.Config) error {
	tensors, err := saved.ReadTensors(f, f.opened.Size())
	if err == nil {
		err = tensors.Verify(c)
	}
	if err != nil {
		return err
	}
	for _, stored := range tensors.List {
		if strings.HasPrefix(stored.Name, saved.StatePrefix) {
			continue
		}
		if err := tensors.Check(stored); err != nil {
			return err
		}
		if strings.HasPrefix(stored.Name, saved.DensePrefix) {
			if err := t.addSaved(f, stored); err != nil {
				return err
			}
		}
	}
	return nil
}

func (t *table) addSaved(f *file, stored safetensors.Tensor) error {
	if stored.DType != safetensors.F32 && stored.DType != safetensors.F64 {
		return unsupportedType(stored.Name, string(stored.DType))
	}
	x := &tensor{place: place{file: f, offset: stored.Offset}, name: stored.Name, spelling: stored.Name, shape: stored.Shape}
	x.typ, x.double = quant.F32, stored.DType == safetensors.F64
	return t.add(x)
}

// rounded reads a tensor of float64, which only a save has.
func (t *tensor) rounded() ([]float32, error) {
	stored, values := make([]float64, t.values()), make([]float32, t.values())
	if err := binary.Read(io.NewSectionReader(t.place, 0, int64(8*len(stored))), binary.LittleEndian, stored); err != nil {
		return nil, errors.Wrapf(err, "tensor %q", t.spelling)
	}
	for i, v := range stored {
		values[i] = float32(v)
	}
	return values, nil
}
