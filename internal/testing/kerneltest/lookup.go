package kerneltest

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// A lookup is a CachedExperts, with what it should do and the host's view of it.
type lookup struct {
	r       *Rig
	router  []kernel.Op // if it has them, these choose the experts
	op      *kernel.CachedExperts
	x, want []float32
	wantLog []kernel.Entry
	late    bool // it should give up on the host

	log, status    []int32
	hostX, hostOut []float32
}

// The words of a lookup's status.
const (
	doneWord = iota
	lateWord
)

// lookup returns an operation without Slots. What it should compute comes from Experts.
func (c cachedCase) lookup(r *Rig, ffn *kernel.FFN, slots []device.Ptr, ids []int32) *lookup {
	x, n := r.normals(c.tokens*c.Hidden, unitInput(c.Hidden)), len(ids)*c.Hidden
	direct := &kernel.Experts{FFN: ffn, X: r.Floats(x), Out: r.Output(n), Tokens: c.tokens, TopK: c.topK, Exact: c.exact, Decode: true}
	direct.Groups, direct.Pairs = r.groupsOf(slots, ids)
	r.Run(direct)
	op := &kernel.CachedExperts{FFN: ffn, IDs: r.Ints(ids), X: direct.X, Out: r.Output(n), Tokens: c.tokens, TopK: c.topK, Exact: c.exact}
	l := &lookup{r: r, op: op, x: x, want: r.Read(direct.Out, n)}
	if c.routed {
		l.route(c.experts, ids)
	}
	return l
}

// route has a router choose the ids of the one token, by its bias. A backend may fuse the lookup with that.
func (l *lookup) route(experts int, ids []int32) {
	r, op, bias := l.r, l.op, make([]float32, experts)
	for k, id := range ids {
		bias[id] = float32(len(ids)-k) / 8
	}
	zeros := kernel.Matrix{Type: quant.F32, Rows: experts, Cols: len(l.x), Data: r.Bytes(make([]byte, 4*experts*len(l.x)))}
	logits := &kernel.MatMul{W: zeros, Bias: r.Floats(bias), X: op.X, Out: r.Output(experts), Tokens: 1, Decode: true}
	op.IDs = r.Output(len(ids))
	l.router = []kernel.Op{logits, &kernel.Route{
		Routing: kernel.Routing{Experts: experts, TopK: len(ids), Scale: 1},
		Logits:  logits.Out, IDs: op.IDs, Weights: r.Output(len(ids)), Tokens: 1,
	}}
}

func (l *lookup) ops() []kernel.Op { return append(slices.Clone(l.router), l.op) }

// missing returns the next operation on a cache.
func (c cachedCase) missing(cache *cache, layer int, ids []int32) *lookup {
	r, first, pieces := cache.r, layer*c.experts, len(cache.pieceStarts())
	l := c.lookup(r, cache.ffn, cache.copies[first:][:c.experts], ids)
	log := r.pinned(4 * len(ids))
	l.log, l.wantLog = cast[int32](log.Bytes), cache.model(first, ids)
	l.op.Slots, l.op.Misses = cache.entry(first), kernel.Misses{
		Sources: cache.sourcesAt.Add(first * pieces * sizeOf[kernel.Source]()), Pieces: pieces,
		Victims: cache.listAt, Log: log.Ptr,
	}
	if cache.splitAt != 0 {
		x, out, status := r.pinned(4*len(l.x)), r.pinned(4*len(l.want)), r.pinned(2*4)
		clear(status.Bytes)
		l.hostX, l.hostOut, l.status = cast[float32](x.Bytes), cast[float32](out.Bytes), cast[int32](status.Bytes)
		l.op.Misses.Host = kernel.HostShare{
			Split: cache.splitAt, Used: cache.usedAt.Add(4 * first),
			X: x.Ptr, Out: out.Ptr, Done: status.Ptr.Add(4 * doneWord), Late: status.Ptr.Add(4 * lateWord),
		}
	}
	return l
}

func onHost(e kernel.Entry) bool { return e.Place() == kernel.OnHost }

func (l *lookup) row(values []float32, i int) []float32 {
	return values[i*l.op.FFN.Up.Cols:][:l.op.FFN.Up.Cols]
}

// answer gives the results of the pairs that should be left to the host.
func (l *lookup) answer() {
	for p, e := range l.wantLog {
		if onHost(e) {
			copy(l.row(l.hostOut, p), l.row(l.want, p))
		}
	}
	atomic.StoreInt32(&l.status[doneWord], 1)
}

// runServed runs the operation beside a host that polls the log.
func (l *lookup) runServed() {
	var host sync.WaitGroup
	defer host.Wait()
	running, stop := context.WithCancel(l.r.tb.Context())
	defer stop()
	host.Go(func() {
		for p := range l.log {
			for ; atomic.LoadInt32(&l.log[p]) < 0; runtime.Gosched() {
				if running.Err() != nil {
					return
				}
			}
		}
		l.verifyTokens("when the log was complete")
		time.Sleep(time.Millisecond) // so that the device has to wait
		l.answer()
	})
	l.r.Run(l.ops()...)
}

func (l *lookup) verify(name string) {
	for p, want := range l.wantLog {
		if got := kernel.Entry(l.log[p]); got != want {
			l.r.tb.Errorf("%s: pair %d is logged as %d: expert %d at place %d; want expert %d at place %d",
				name, p, got, got.Expert(), got.Place(), want.Expert(), want.Place())
			return
		}
	}
	if l.status != nil && (l.status[lateWord] != 0) != l.late {
		l.r.tb.Errorf("%s: Late is %d, want %t", name, l.status[lateWord], l.late)
	}
	l.verifyTokens(name)
	l.verifyResults(name)
}

func (l *lookup) verifyTokens(name string) {
	for p, e := range l.wantLog {
		if token := p / l.op.TopK; onHost(e) && !slices.Equal(l.row(l.hostX, token), l.row(l.x, token)) {
			l.r.tb.Errorf("%s: the host lacks token %d, for pair %d", name, token, p)
			return
		}
	}
}

func (l *lookup) verifyResults(name string) {
	got := l.r.Read(l.op.Out, len(l.want))
	for p, e := range l.wantLog {
		if l.late && onHost(e) {
			copy(l.row(got, p), l.row(l.want, p)) // it is undefined
		}
	}
	if err := identical(result{values: got}, result{values: l.want, width: l.op.FFN.Down.Rows}); err != nil {
		places := generate(min(len(l.wantLog), 32), func(p int) int { return l.wantLog[p].Place() })
		l.r.tb.Errorf("%s, against Experts: %v; the first rows' places are %v", name, err, places)
	}
}
