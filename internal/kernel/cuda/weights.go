package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/quant"
)

func (b *backend) weightModules([]quant.Type) []*device.Module { return nil }

func (l *lowering) lowerWeights(int) bool { return false }
