// Package cpu runs kernel operations on the host's cores.
//
// Each operation is written once, in Go, over a few inner loops called routines. Those exist in
// plain Go for any processor, and on amd64 in assembly for AVX2 and for AVX-512, with and without
// VBMI, which directory gen generates.
//
// Work is cut into tasks that write disjoint outputs, and no sum spans two tasks. How it is cut
// may therefore depend on the number of workers, and the results still do not.
package cpu

import (
	"reflect"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

type backend struct {
	routines
	workers int
}

// New returns the fastest backend that this processor can run.
func New(dev device.Device) kernel.Backend { return &backend{available()[0], dev.Info().Processors} }

// Plain returns the backend that others are tested against. It uses no assembly, and computes
// every product as if it were Exact.
func Plain(dev device.Device) kernel.Backend { return &backend{unrounded{}, dev.Info().Processors} }

// Prepare has nothing to compile.
func (b *backend) Prepare(types []quant.Type) error {
	for _, t := range types {
		if !quant.Supported(t) {
			return errors.Errorf("weight %v is not supported", t)
		}
	}
	return nil
}

// Scratch returns the most that any one of ops needs, since they run one after another.
func (b *backend) Scratch(ops []kernel.Op) int {
	most := 0
	for _, op := range ops {
		most = max(most, b.scratchBytes(op))
	}
	return most
}

// scratchBytes lays out op's scratch as running it will, but only counts the bytes.
func (b *backend) scratchBytes(op kernel.Op) int {
	var s scratch
	switch op := op.(type) {
	case *kernel.MatMul:
		b.matMulSpace(&s, op)
	case *kernel.AddProduct:
		b.matMulSpace(&s, &op.MatMul)
	case *kernel.Grouped:
		return b.Scratch(op.Split())
	case *kernel.HeadMatMul:
		b.headSpace(&s, op)
	case *kernel.Experts:
		b.expertSpace(&s, op)
	case *kernel.CachedExperts:
		b.cachedSpace(&s, op)
	case *kernel.MatMulBack, *kernel.HeadMatMulBack:
		b.matMulBackSpace(&s)
	case *kernel.AttentionBack:
		b.attentionBackSpace(&s, op)
	case *kernel.CausalConvBack:
		b.convSpace(&s, &op.CausalConv)
	case *kernel.DeltaRuleBack:
		b.deltaBackSpace(&s, op)
	case *kernel.CrossEntropy:
		b.entropySpace(&s, op)
	case *kernel.Attention:
		b.attentionSpace(&s, op)
	case *kernel.ExactAttention:
		b.attentionSpace(&s, &op.Attention)
	case *kernel.Select:
		b.selectSpace(&s, op)
	case *kernel.MixStreams:
		b.mixSpace(&s, op)
	case *kernel.CompressedAttention:
		b.compressedSpace(&s, op)
	case *kernel.CausalConv:
		b.convSpace(&s, op)
	case *kernel.DeltaRule:
		b.deltaSpace(&s, op)
	case *kernel.ChannelDelta:
		b.channelDeltaSpace(&s, op)
	case *kernel.Route:
		b.routeSpace(&s, op.Routing)
	case *kernel.RouteBack:
		b.routeSpace(&s, op.Routing)
	}
	return s.used
}

// Lower makes one launch of each operation.
func (b *backend) Lower(dst []device.Kernel, ops []kernel.Op, ws kernel.Workspace) ([]device.Kernel, error) {
	for _, op := range ops {
		if op == nil {
			return dst, errors.New("an operation is nil")
		}
		name, size := reflect.TypeOf(op).Elem().Name(), b.scratchBytes(op)
		if size > 0 && ws.Scratch == 0 {
			return dst, errors.Errorf("%s needs %d bytes of scratch, and has none", name, size)
		}
		shared := new(sharedLoops)
		dst = append(dst, device.Kernel{Name: name, Run: func(h device.Host) {
			launch{b, h, shared}.run(op, &scratch{memory: view[byte](h, ws.Scratch, size)})
		}})
	}
	return dst, nil
}

// A launch is a backend at work on a host.
type launch struct {
	*backend
	host   device.Host
	shared *sharedLoops
}

func (l launch) run(op kernel.Op, s *scratch) {
	switch op := op.(type) {
	case *kernel.Embed:
		l.embed(op)
	case *kernel.MatMul:
		l.matMul(op, l.matMulSpace(s, op), false)
	case *kernel.AddProduct:
		l.matMul(&op.MatMul, l.matMulSpace(s, &op.MatMul), true)
	case *kernel.Grouped:
		for _, part := range op.Split() {
			l.run(part, &scratch{memory: s.memory})
		}
	case *kernel.HeadMatMul:
		l.headMatMul(op, l.headSpace(s, op))
	case *kernel.RMSNorm:
		l.rmsNorm(op)
	case *kernel.Binary:
		l.binary(op)
	case *kernel.Scale:
		l.scale(op)
	case *kernel.Activate:
		l.activate(op)
	case *kernel.KeepColumns:
		l.keepColumns(op)
	case *kernel.Route:
		l.route(op, l.routeSpace(s, op.Routing))
	case *kernel.Experts:
		l.experts(op, l.index(op.Pairs, op.Tokens*op.TopK), l.expertSpace(s, op))
	case *kernel.CachedExperts:
		l.cachedExperts(op, l.cachedSpace(s, op))
	case *kernel.TopK:
		l.topK(op)
	case *kernel.Combine:
		l.combine(op)
	case *kernel.Rope:
		l.rope(op)
	case *kernel.Attention:
		l.attention(op, l.attentionSpace(s, op))
	case *kernel.ExactAttention:
		l.attention(&op.Attention, l.attentionSpace(s, &op.Attention))
	case *kernel.Select:
		l.selectGroups(op, l.selectSpace(s, op))
	case *kernel.StreamNorm:
		l.streamNorm(op)
	case *kernel.MixStreams:
		l.mixStreams(op, l.mixSpace(s, op))
	case *kernel.Balance:
		l.balance(op)
	case *kernel.Blend:
		l.blend(op)
	case *kernel.Inject:
		l.inject(op)
	case *kernel.CompressedAttention:
		l.compressedAttention(op, l.compressedSpace(s, op))
	case *kernel.Pool:
		l.pool(op)
	case *kernel.CausalConv:
		l.causalConv(op, l.convSpace(s, op))
	case *kernel.DeltaRule:
		l.deltaRule(op, l.deltaSpace(s, op))
	case *kernel.ChannelDelta:
		l.channelDelta(op, l.channelDeltaSpace(s, op))
	case *kernel.LayerNorm:
		l.layerNorm(op)
	case *kernel.MatMulBack:
		l.matMulBack(op, l.matMulBackSpace(s))
	case *kernel.Outer:
		l.outer(op)
	case *kernel.HeadMatMulBack:
		l.headMatMulBack(op, l.matMulBackSpace(s))
	case *kernel.HeadOuter:
		l.headOuter(op)
	case *kernel.AttentionBack:
		l.attentionBack(op, l.attentionBackSpace(s, op))
	case *kernel.CausalConvBack:
		l.causalConvBack(&op.CausalConv, l.convSpace(s, &op.CausalConv))
	case *kernel.DeltaRuleBack:
		l.deltaRuleBack(op, l.deltaBackSpace(s, op))
	case *kernel.LimitBack:
		l.limitBack(op)
	case *kernel.CrossEntropy:
		l.crossEntropy(op, l.entropySpace(s, op))
	case *kernel.ActivateBack:
		l.activateBack(op)
	case *kernel.RMSNormBack:
		l.rmsNormBack(op)
	case *kernel.Gather:
		l.gather(op)
	case *kernel.Scatter:
		l.scatter(op)
	case *kernel.RowDot:
		l.rowDot(op)
	case *kernel.RouteBack:
		l.routeBack(op, l.routeSpace(s, op.Routing))
	default:
		panic(errors.Errorf("the CPU has no kernel for %T", op))
	}
}

// Costs are rough counts of steps of plain Go, each of which takes about a nanosecond.
const (
	taskCost = 16 << 10 // the least that is worth handing to another core
	expCost  = 16       // of math.Exp and the like
	fmaShare = 16       // multiply-adds that the routines do in one step
)

func ceilDiv(n, d int) int { return (n + d - 1) / d }

func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }
