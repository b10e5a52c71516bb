package bench_test

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sync/errgroup"

	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/examples/llm/openai"
	"github.com/sluice/sluice/ops"
)

// BenchmarkServe does the work of BenchmarkDecodeBatch with 8 sequences twice: as that does, and then as 8
// clients that stream over HTTP. Both are timed from when every sequence has its first token.
func BenchmarkServe(b *testing.B) {
	const clients = 8
	stride := cmp.Or(*strideFlag, 11)
	for _, percent := range []float64{25, 100} {
		b.Run(fmt.Sprintf("budget=%g/clients=%d", percent, clients), func(b *testing.B) {
			var direct, served rate
			for b.Loop() {
				s := openReplay(b, ops.ExpertShare(percent/100))
				step := s.batch(b, clients, stride)
				step()
				start := time.Now()
				for range *tokensFlag - 1 {
					step()
				}
				direct.add(clients*(*tokensFlag-1), time.Since(start))
				check(b, s.close())

				server := serveReplay(b, ops.ExpertShare(percent/100))
				served.add(server.streamTogether(b, clients, stride))
				check(b, server.close())
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(served.perSecond(), "tok/s")
			b.ReportMetric(direct.perSecond(), "direct-tok/s")
			b.ReportMetric(100*served.perSecond()/direct.perSecond(), "%direct")
		})
	}
}

// BenchmarkServePause finds the longest wait between two tokens of a stream, while another client's prompt
// of 4,096 uniformly random ids is read at 25%. The first prompt meets an engine that has timed no chunk.
func BenchmarkServePause(b *testing.B) {
	const promptTokens, warmTokens = 4096, 16
	s, rng := serveReplay(b, ops.ExpertShare(0.25)), rand.New(rand.NewPCG(1, 0))
	var longest time.Duration
	var read rate
	for b.Loop() {
		prompt := make([]int, promptTokens)
		for i := range prompt {
			prompt[i] = rng.IntN(s.engine.Vocabulary())
		}
		ctx, leave := context.WithCancel(b.Context())
		var reader errgroup.Group
		var last time.Time
		tokens, done := 0, make(chan struct{})
		err := s.stream(ctx, []int{0}, s.engine.Context(), func() {
			if tokens++; tokens > warmTokens {
				longest = max(longest, time.Since(last))
			} else if tokens == warmTokens {
				reader.Go(func() error {
					defer close(done)
					start := time.Now()
					err := s.stream(b.Context(), prompt, 1, func() {})
					read.add(promptTokens, time.Since(start))
					return err
				})
			}
			select {
			case <-done:
				leave()
			default:
				last = time.Now()
			}
		})
		left := ctx.Err() != nil
		leave()
		if check(b, reader.Wait()); !left {
			b.Fatalf("the stream ended before the prompt had been read: %v", err)
		}
	}
	b.ReportMetric(longest.Seconds()*1000, "pause-ms")
	b.ReportMetric(read.perSecond(), "prompt-tok/s")
}

type rate struct {
	tokens int
	time   time.Duration
}

func (r *rate) add(tokens int, took time.Duration) { r.tokens, r.time = r.tokens+tokens, r.time+took }
func (r *rate) perSecond() float64                 { return float64(r.tokens) / r.time.Seconds() }

// A server has the replay model behind HTTP.
type server struct {
	*httptest.Server
	engine *engine.Engine
}

func serveReplay(b *testing.B, opts ...ops.Option) *server {
	path, err := replayModel()
	check(b, err)
	e, err := engine.Open(b.Context(), path, engine.Options{}, append(opts, ops.Device(dev))...)
	check(b, err)
	s := &server{httptest.NewServer(openai.NewHandler(e, openai.Options{})), e}
	b.Cleanup(func() { check(b, s.close()) })
	return s
}

// close may be called again.
func (s *server) close() error {
	s.Close()
	return s.engine.Close()
}

// streamTogether returns how many tokens came after every client's first, and the time that they took.
func (s *server) streamTogether(b *testing.B, clients, stride int) (tokens int, took time.Duration) {
	var mu sync.Mutex
	var start time.Time
	var all errgroup.Group
	begun := 0
	for i := range clients {
		all.Go(func() error {
			first := true
			return s.stream(b.Context(), []int{i * stride}, *tokensFlag, func() {
				mu.Lock()
				defer mu.Unlock()
				if first {
					first, begun, start = false, begun+1, time.Now()
				} else if begun == clients {
					tokens, took = tokens+1, time.Since(start)
				}
			})
		})
	}
	check(b, all.Wait())
	return tokens, took
}

// stream calls got as each piece of a greedy completion arrives. That is one token, unless it takes several to
// make a character.
func (s *server) stream(ctx context.Context, prompt []int, tokens int, got func()) error {
	ids := strings.ReplaceAll(fmt.Sprint(prompt), " ", ",")
	body := fmt.Sprintf(`{"prompt": %s, "max_tokens": %d, "temperature": 0, "stream": true}`, ids, tokens)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, s.URL+"/v1/completions", strings.NewReader(body))
	if err != nil {
		return err
	}
	response, err := s.Client().Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	lines := bufio.NewScanner(response.Body)
	for lines.Scan() {
		var event struct{ Choices []struct{ Text string } }
		switch data := bytes.TrimPrefix(lines.Bytes(), []byte("data: ")); {
		case len(data) == 0:
		case string(data) == "[DONE]":
			return nil
		case json.Unmarshal(data, &event) != nil || len(event.Choices) != 1:
			return errors.Errorf("the server sent %s", data)
		case event.Choices[0].Text != "":
			got()
		}
	}
	return cmp.Or(lines.Err(), errors.New("the stream broke off"))
}
