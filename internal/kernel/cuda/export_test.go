package cuda

import (
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// ServingAll has b compile each module once for the basic weight types and once for the others,
// instead of once for each type.
func ServingAll(b kernel.Backend) kernel.Backend {
	var all typeSet
	for _, t := range append(quant.Types(), quant.ApartTypes()...) {
		all |= setOf(t)
	}
	for _, name := range []engine{vectorBytes, vectorFloats, tilesHalves, tilesFloats, tilesBack, "embed", "heads", "heads_back"} {
		b.(*backend).modules.serving(string(name), basicTypes)
		b.(*backend).modules.serving(string(name), all&^basicTypes)
	}
	return b
}
