package cuda

import (
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// ServingAll has b compile each module once for all weight types, instead of once for each type.
func ServingAll(b kernel.Backend) kernel.Backend {
	var all typeSet
	for _, t := range quant.Types() {
		all |= setOf(t)
	}
	for _, name := range []engine{vectorBytes, vectorFloats, tilesHalves, tilesFloats, "embed"} {
		b.(*backend).modules.serving(string(name), all)
	}
	return b
}
