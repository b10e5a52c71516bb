package cuda

import (
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/format/quant"
)

func TestOnlyTheTypesThatNeedItGetAModulesSecondBuild(t *testing.T) {
	for _, name := range []engine{vectorBytes, vectorFloats, tilesHalves, tilesFloats, tilesBack, "embed"} {
		for types, second := range map[typeSet]bool{basicTypes: false, setOf(quant.Q4_K) | setOf(quant.IQ3_S): true} {
			ptx, err := source(string(name), 90, types)
			if err != nil {
				t.Fatal(err)
			}
			if strings.Count(ptx, ".target sm_90") != 1 || strings.Contains(ptx, "\f") {
				t.Errorf("%s for types %#x is not one module", name, types)
			}
			if got := strings.Contains(ptx, "IQ3_S_Codebook"); got != second {
				t.Errorf("%s for types %#x has codebooks: %v", name, types, got)
			}
		}
	}
}
