package cuda

import (
	"unsafe"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// dispatch is Dispatch in cached.cuh.
type dispatch struct {
	hitJobs, gatheredJobs, allJobs, pairs, gathered, hostPairs, counts device.Ptr
}

// dispatchParams is DispatchParams in dispatch.cu.
type dispatchParams struct {
	out                                  dispatch
	ids, slots, x, sources, victims, log device.Ptr
	host                                 kernel.HostShare
	pairs, topK, width, pieces, jobSize  int32
}

// The values of Transfer in vector.cuh.
const (
	noTransfer int32 = iota
	gather
	collect
)

// deviceJobs is DeviceJobs in vector.cuh.
type deviceJobs struct {
	jobs, ids, slots        device.Ptr
	dispatch                dispatch
	host                    kernel.HostShare
	fresh, transfer, pieces int32
}

// cachedExperts reports whether op's experts are narrow enough for vector products.
//
// If some may be missing, the hits' gate and up run while the misses are gathered, and the misses'
// follow. The CPU has until the end of the down product for its share.
func (l *lowering) cachedExperts(op *kernel.CachedExperts) bool {
	experts := &kernel.Experts{FFN: op.FFN, X: op.X, Out: op.Out, Tokens: op.Tokens, TopK: op.TopK, Exact: op.Exact}
	pairs, size, m := op.Tokens*op.TopK, l.expertJobSize(experts), op.Misses
	if size == 0 {
		return false
	}
	jobs := deviceJobs{ids: op.IDs, slots: op.Slots}
	if op.Tokens > 1 || m.Log != 0 {
		d := l.dispatch(op, size)
		jobs, experts.Pairs = deviceJobs{jobs: d.allJobs, dispatch: d, host: m.Host, pieces: int32(m.Pieces)}, d.pairs
	}
	p := l.expertProducts(experts, size, pairs)
	p.in.cached, p.down.cached = jobs, jobs
	p.in.cached.fresh = 1
	if m.Log == 0 {
		l.launchInward(&p, pairs, 0)
	} else {
		p.in.cached.jobs, p.in.cached.transfer = jobs.dispatch.hitJobs, gather
		l.launchInward(&p, pairs, 0)
		p.in.cached.jobs = jobs.dispatch.gatheredJobs
		l.launchInward(&p, pairs, ceilDiv(pairs, 4))
	}
	if m.Host.Split != 0 {
		p.down.cached.transfer = collect
	}
	l.launchDown(&p, pairs)
	return true
}

func (l *lowering) dispatch(op *kernel.CachedExperts, jobSize int) dispatch {
	const gatheredBytes = 16 // of a Gathered
	pairs, m := op.Tokens*op.TopK, op.Misses
	jobs := func() device.Ptr { return l.scratch(pairs * int(unsafe.Sizeof(job{}))) }
	d := dispatch{jobs(), jobs(), jobs(), l.scratch(4 * pairs), l.scratch(gatheredBytes * pairs), l.scratch(4 * pairs), l.scratch(2 * 4)}
	threads := roundUp(pairs, 32)
	if m.Host.Split != 0 {
		threads = max(threads, 256) // to copy tokens to the host
	}
	launch(l, l.modules.named("dispatch"), "dispatch", shape{threads: threads}, &dispatchParams{
		d, op.IDs, op.Slots, op.X, m.Sources, m.Victims, m.Log, m.Host,
		int32(pairs), int32(op.TopK), int32(op.FFN.Up.Cols), int32(m.Pieces), int32(jobSize),
	})
	return d
}
