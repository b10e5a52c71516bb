package checkpoint

import (
	"fmt"

	"github.com/sluice/sluice/moe/internal/saved"
)

// sluice is what package train saves: layers alone, each with settings of its own.
var sluice = family{name: saved.ModelType, defaults: `{}`, layers: savedLayers}

func savedLayers(s *settings, t *table) []blueprint {
	c := saved.Config{Version: s.integer(key{hub: "format_version"}, 0, maxSize), LayerCount: t.layers}
	err := saved.CheckVersion(c.Version)
	if c.Version > saved.Version {
		err = fmt.Errorf("%w: %w", ErrUnsupported, err)
	}
	s.fail(err)

	config, _ := s.values.(object)
	c.Layers, err = decode[[]saved.Layer](config, "layers", "a list of layers")
	s.fail(err)
	layers, err := c.Blueprints()
	s.fail(err)

	blueprints := make([]blueprint, len(layers))
	for i, l := range layers {
		blueprints[i] = blueprint{
			Layer: l, gatedShared: c.Layers[i].SharedGate, routerless: !t.has(layerPrefix(i) + "ffn_gate_inp.weight"),
		}
	}
	return blueprints
}
