package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// weightModules returns the modules that weights of these types need. Those that only Exact, an adapter
// or a backward pass would add are left to their first launch.
func (b *backend) weightModules(types []quant.Type) []*device.Module {
	modules := []*device.Module{b.modules.named("rows")}
	var all typeSet
	vectors := map[engine]typeSet{}
	for _, t := range types {
		if all&setOf(t) == 0 {
			modules = append(modules, b.modules.serving(string(tileEngine(t, false)), setOf(t)))
		}
		all |= setOf(t)
		vectors[vectorEngine(t, false)] |= setOf(t)
	}
	// One launch of a vector product may multiply by matrices of several types.
	for e, set := range vectors {
		modules = append(modules, b.modules.serving(string(e), set))
	}
	return append(modules, b.modules.serving("embed", all))
}

// lowerWeights lowers operation i, with any that it fuses, and reports whether it did.
func (l *lowering) lowerWeights(i int) bool {
	switch op := l.ops[i].(type) {
	case *kernel.Combine, *kernel.Binary, *kernel.RMSNorm, *kernel.MatMul:
		l.lowerChain(i)
	case *kernel.HeadMatMul:
		l.headMatMul(op)
	case *kernel.Experts:
		l.experts(op)
	case *kernel.CachedExperts:
		return l.cachedExperts(op)
	case *kernel.Route:
		l.route(op)
	case *kernel.Embed:
		l.embed(op)
	case *kernel.MatMulBack:
		l.matMulBack(op, nil)
	case *kernel.AddProduct:
		l.addProducts(i, op)
	case *kernel.Grouped:
		return l.grouped(op)
	default:
		return false
	}
	return true
}

type embedParams struct {
	table, ids, out        device.Ptr
	format, cols, rowBytes int32
}

func (l *lowering) embed(op *kernel.Embed) {
	t := op.Table
	p := embedParams{t.Data, op.IDs, op.Out, int32(t.Type), int32(t.Cols), int32(quant.Size(t.Type, t.Cols))}
	launch(l, l.modules.serving("embed", setOf(t.Type)), "embed", shape{grid: [3]int{op.Tokens}, threads: 128}, &p)
}
