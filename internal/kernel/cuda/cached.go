package cuda

import (
	"unsafe"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// dispatch is Dispatch in cached.cuh.
type dispatch struct {
	jobs, laterJobs, pairs, sources, hostPairs, hostCount device.Ptr
}

// dispatchParams is DispatchParams in dispatch.cuh.
type dispatchParams struct {
	out                                  dispatch
	ids, slots, x, sources, victims, log device.Ptr
	host                                 kernel.HostShare
	pairs, topK, width, pieces, jobSize  int32
}

// deviceJobs is DeviceJobs in vector.cuh.
type deviceJobs struct {
	jobs, ids, slots         device.Ptr
	fresh, collects, gathers int32
}

// cachedExperts reports whether op's experts are narrow enough for vector products.
//
// A missing expert is gathered by the blocks of its first job, beside those of the hits. Any other jobs
// that it has follow in launches of their own. The CPU has until the end of the last for its share.
func (l *lowering) cachedExperts(op *kernel.CachedExperts) bool {
	experts := &kernel.Experts{FFN: op.FFN, X: op.X, Out: op.Out, Tokens: op.Tokens, TopK: op.TopK, Exact: op.Exact}
	pairs, size, m := op.Tokens*op.TopK, l.expertJobSize(experts), op.Misses
	if size == 0 {
		return false
	}
	jobs, d := deviceJobs{ids: op.IDs, slots: op.Slots}, dispatchParams{}
	if op.Tokens > 1 || m.Log != 0 {
		d = l.dispatch(op, size)
		jobs, experts.Pairs = deviceJobs{jobs: d.out.jobs, gathers: flag(m.Log != 0)}, d.out.pairs
	}
	p := l.expertProducts(experts, size, pairs)
	p.in.dispatch, p.down.dispatch = d, d
	p.in.cached, p.down.cached = jobs, jobs
	p.in.cached.fresh = 1
	l.launchInward(&p, pairs)
	if later := op.TopK * (op.Tokens - 1) / size; m.Log != 0 && op.Tokens > size {
		l.launchDown(&p, pairs)
		jobs, pairs = deviceJobs{jobs: d.out.laterJobs}, later
		p.in.cached, p.down.cached = jobs, jobs
		l.launchInward(&p, pairs)
	}
	p.down.cached.collects = flag(m.Host.Split != 0)
	l.launchDown(&p, pairs)
	return true
}

// dispatch looks op's experts up: in the launch ahead, if that routes op's one token, or else in its own.
func (l *lowering) dispatch(op *kernel.CachedExperts, jobSize int) dispatchParams {
	pairs, m := op.Tokens*op.TopK, op.Misses
	jobs := func() device.Ptr { return l.scratch(pairs * int(unsafe.Sizeof(job{}))) }
	d := dispatchParams{
		dispatch{jobs(), jobs(), l.scratch(4 * pairs), l.scratch(8 * pairs), l.scratch(4 * pairs), l.scratch(4)},
		op.IDs, op.Slots, op.X, m.Sources, m.Victims, m.Log, m.Host,
		int32(pairs), int32(op.TopK), int32(op.FFN.Up.Cols), int32(m.Pieces), int32(jobSize),
	}
	if p := l.lastRouter(); p != nil && op.Tokens == 1 && p.work.tokens == 1 && p.router.ids == op.IDs && p.router.topK == d.topK {
		p.dispatch = d
		return d
	}
	threads := roundUp(pairs, 32)
	if m.Log != 0 {
		threads = max(threads, 256) // to read the victims meanwhile, and copy tokens to the host
	}
	launch(l, l.modules.named("dispatch"), "dispatch", shape{threads: threads}, &d)
	return d
}

// lastRouter returns the parameters of the last launch, if that is of [routerKernel].
func (l *lowering) lastRouter() *vectorParams {
	if n := len(l.kernels); n > 0 && l.kernels[n-1].Name == routerKernel {
		return (*vectorParams)(unsafe.Pointer(unsafe.SliceData(l.kernels[n-1].Params)))
	}
	return nil
}
