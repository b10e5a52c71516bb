package openai

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/stress"
	"github.com/sluice/sluice/ops"
)

var soakFlag = flag.Duration("soak", time.Second, "how long the clients of the soak test go on; with more, their requests are more and longer")

// An order is the parameters of a request, less the closing brace, and the text that it gets alone.
type order struct{ params, text string }

// orders makes requests whose prompts often start alike, and has an engine of one request at a time
// answer them.
func orders(t *testing.T, n, tokens int) (all []order) {
	const source = "// Close closes the server.\nfunc (s *Server) Close() error {\n\ts.mu.Lock()\n\tdefer s.mu.Unlock()\n\tfor _, c := range s.conns {\n"
	s, random := openWith(t, reference.Gopher(t), Options{}, time.Minute), rand.New(rand.NewPCG(1, 0))
	for seed := range n {
		prompt := strings.Repeat(source, random.IntN(1+tokens/128)) + source[random.IntN(2)*28:][:1+random.IntN(90)]
		extra := []string{`"top_k": 0`, `"logprobs": 2`, `"stop": ["err", "}\n"]`, `"frequency_penalty": 0.5`, `"temperature": 0`, `"n": 1`}[seed%6]
		params := fmt.Sprintf(`{"prompt": %q, "seed": %d, "max_tokens": %d, %s`, prompt, seed, 1+random.IntN(tokens), extra)
		all = append(all, order{params, s.post(texts, params+"}").Choices[0].Text})
	}
	return all
}

func TestManyUnrulyClientsGetTheirOwnTextAndLeaveNothing(t *testing.T) {
	n, tokens := 12, 12
	if *soakFlag > time.Second {
		n, tokens = 120, 512
	}
	all := orders(t, n, tokens)
	dev := devicetest.Watch(t, host.New())
	stress.NoLeaks(t, t.TempDir(), func() {
		const oneContext = 4 << 20 // so that long replies preempt each other
		e := must(engine.Open(t.Context(), reference.Gopher(t), engine.Options{KVMemory: oneContext}, ops.Device(dev), ops.ExpertShare(0.25)))
		defer e.Close()
		h, listener := NewHandler(e, Options{MaxRequests: 48}), must(net.Listen("tcp", "127.0.0.1:0"))
		ctx, drain := context.WithCancel(t.Context())
		var serving, clients sync.WaitGroup
		serving.Go(func() {
			if err := h.Serve(ctx, listener, time.Minute); err != nil {
				t.Error(err)
			}
		})
		before := e.Stats().Runtime.Heap
		s := &soak{t: t, url: "http://" + listener.Addr().String() + texts, orders: all, transport: &http.Transport{MaxIdleConnsPerHost: 64}}
		for seed := range uint64(64) {
			clients.Go(func() { s.client(seed) })
		}
		clients.Wait()
		stats := settle(h)
		s.transport.CloseIdleConnections()
		drain()
		serving.Wait()

		// Beside the prefix cache and the plans, which have a block of their own, nothing is left.
		heap := stats.Runtime.Heap
		if grown := heap.LiveBytes - heap.DedicatedBytes - (before.LiveBytes - before.DedicatedBytes); grown > stats.CacheBytes || stats.CacheBytes > stats.KVMemory {
			t.Errorf("%d more bytes are live, and the cache has %d of %d", grown, stats.CacheBytes, stats.KVMemory)
		}
		var memory runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&memory)
		t.Logf("%d whole replies, %d left early and %d refused as busy; %d tokens, %d cached and %d preemptions; peak device memory %d, Go's heap %d",
			s.whole.Load(), s.left.Load(), s.busy.Load(), stats.GeneratedTokens, stats.CachedTokens, stats.Preemptions, stats.Runtime.PeakDeviceBytes, memory.HeapAlloc)
		if s.whole.Load() == 0 {
			t.Error("no reply was whole")
		}
	})
}

type soak struct {
	t                 *testing.T
	url               string
	orders            []order
	transport         *http.Transport
	whole, left, busy atomic.Int64
}

func (s *soak) client(seed uint64) {
	random := rand.New(rand.NewPCG(seed, 1))
	for start := time.Now(); time.Since(start) < *soakFlag && !s.t.Failed(); {
		s.request(random)
	}
}

// A fickle reader stalls now and then, and may fail partway.
type fickle struct {
	io.Reader
	random *rand.Rand
	left   int // bytes, until it does
}

func (f *fickle) Read(p []byte) (int, error) {
	if f.random.IntN(20) == 0 {
		time.Sleep(time.Duration(f.random.Int64N(int64(min(*soakFlag/20, 2*time.Second)))))
	}
	if f.left <= 0 {
		return 0, io.ErrUnexpectedEOF
	}
	n, err := f.Reader.Read(p[:min(len(p), f.left, 1+f.random.IntN(2000))])
	f.left -= n
	return n, err
}

// request leaves while it sends, while it waits, while it reads, or not at all.
func (s *soak) request(random *rand.Rand) {
	o, stream, leaves := s.orders[random.IntN(len(s.orders))], random.IntN(3) > 0, random.IntN(8)
	params := fmt.Sprintf(`%s, "stream": %v}`, o.params, stream)
	body := &fickle{strings.NewReader(params), rand.New(rand.NewPCG(random.Uint64(), 0)), 1 << 30}
	answer := &fickle{nil, random, 1 << 30}
	ctx, cancel := context.WithCancel(s.t.Context())
	defer cancel()
	switch leaves {
	case 0:
		body.left = random.IntN(len(params))
	case 1:
		defer time.AfterFunc(time.Duration(random.Int64N(int64(min(*soakFlag/2, 10*time.Second)))), cancel).Stop()
	case 2:
		answer.left = random.IntN(3000)
	}
	response, err := s.transport.RoundTrip(must(http.NewRequestWithContext(ctx, http.MethodPost, s.url, body)))
	var data []byte
	if err == nil {
		answer.Reader = response.Body
		data, err = io.ReadAll(answer)
		response.Body.Close()
	}
	if response != nil && response.StatusCode == http.StatusTooManyRequests {
		s.busy.Add(1)
		time.Sleep(min(*soakFlag/10, time.Second))
		return
	}
	if !stream {
		data = fmt.Appendf(nil, "data: %s\ndata: [DONE]\n", data)
	}
	switch got, done := events(bytes.NewReader(data)); {
	case err != nil && leaves <= 2 && strings.HasPrefix(o.text, textOf(got)):
		s.left.Add(1)
	case err == nil && done && len(got) > 0 && got[0].Error == nil && textOf(got) == o.text:
		s.whole.Add(1)
	default:
		s.t.Errorf("%s gave %q, %v; want %q", params, textOf(got), err, o.text)
	}
}
