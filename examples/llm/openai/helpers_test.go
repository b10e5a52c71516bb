package openai

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/internal/testing/scripted"
	"github.com/sluice/sluice/ops"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A pipes is a listener whose connections have no buffers, so that a client who stops reading blocks the
// server's next write.
type pipes struct {
	conns  chan net.Conn
	closed context.Context
	close  context.CancelFunc
}

func (p *pipes) Accept() (net.Conn, error) {
	select {
	case conn := <-p.conns:
		return conn, nil
	case <-p.closed.Done():
		return nil, net.ErrClosed
	}
}

func (p *pipes) Close() error   { p.close(); return nil }
func (p *pipes) Addr() net.Addr { return &net.TCPAddr{} }

func (p *pipes) dial(context.Context, string, string) (net.Conn, error) {
	client, server := net.Pipe()
	select {
	case p.conns <- server:
		return client, nil
	case <-p.closed.Done():
		return nil, net.ErrClosed
	}
}

// A site is a server of the scripted model, and a client of it.
type site struct {
	*Handler
	t        *testing.T
	listener *pipes
	client   *http.Client
	drain    context.CancelFunc
	wait     func() error // for Serve
}

func open(t *testing.T, opts Options) *site { return openWith(t, scripted.Model(t), opts, time.Minute) }

func openWith(t *testing.T, path string, opts Options, drain time.Duration) *site {
	e := must(engine.Open(t.Context(), path, engine.Options{}, ops.DeviceName("cpu")))
	t.Cleanup(func() { e.Close() })
	opts.Names = []string{"owner/name", "alias"}
	s := &site{Handler: NewHandler(e, opts), t: t, listener: &pipes{conns: make(chan net.Conn)}}
	s.listener.closed, s.listener.close = context.WithCancel(context.Background())
	s.client = &http.Client{Transport: &http.Transport{DialContext: s.listener.dial, DisableKeepAlives: true, ReadBufferSize: 1}}
	ctx, cancel := context.WithCancel(t.Context())
	served := make(chan error, 1)
	go func() { served <- s.Serve(ctx, s.listener, drain) }()
	s.drain, s.wait = cancel, sync.OnceValue(func() error { return <-served })
	t.Cleanup(func() { _ = s.wait() })
	return s
}

// do sends a POST, or a GET if there is no body. The headers are pairs of name and value.
func (s *site) do(path, body string, headers ...string) *http.Response {
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	r := must(http.NewRequest(method, "http://localhost:8080"+path, strings.NewReader(body)))
	for i := 0; i < len(headers); i += 2 {
		if r.Header.Set(headers[i], headers[i+1]); headers[i] == "Host" {
			r.Host = headers[i+1]
		}
	}
	response := must(s.client.Do(r))
	s.t.Cleanup(func() { response.Body.Close() })
	return response
}

// raw sends the start of a request, and leaves the rest to the caller.
func (s *site) raw(start string) net.Conn {
	conn := must(s.listener.dial(s.t.Context(), "", ""))
	s.t.Cleanup(func() { conn.Close() })
	must(io.WriteString(conn, "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"+start))
	return conn
}

// An answer is a response or one of its events, with the fields of both kinds of completion.
type answer struct {
	ID, Object, Model string
	Choices           []struct {
		Text           string
		Message, Delta message
		Logprobs       struct {
			textLogprobs
			chatLogprobs
		}
		Finish string `json:"finish_reason"`
	}
	Usage usage
	Error *failure
}

func decode(response *http.Response) (a answer) {
	defer response.Body.Close()
	if err := json.Unmarshal(must(io.ReadAll(response.Body)), &a); err != nil {
		panic(err)
	}
	return a
}

func (s *site) post(path, body string) answer {
	s.t.Helper()
	a := decode(s.do(path, body))
	if a.Error != nil || len(a.Choices) != 1 {
		s.t.Fatalf("%s gave %d choices, and %v", body, len(a.Choices), a.Error)
	}
	return a
}

// events reads a stream, and reports whether it ended with [DONE].
func events(stream io.Reader) (all []answer, done bool) {
	for lines := bufio.NewScanner(stream); lines.Scan(); {
		var a answer
		if data, ok := strings.CutPrefix(lines.Text(), "data: "); data == "[DONE]" {
			done = true
		} else if ok && json.Unmarshal([]byte(data), &a) == nil {
			all = append(all, a)
		}
	}
	return all, done
}

func textOf(stream []answer) string {
	var text strings.Builder
	for _, a := range stream {
		for _, c := range a.Choices {
			text.WriteString(c.Text)
		}
	}
	return text.String()
}

// saying returns the parameters that make the model write some tokens.
func saying(ids ...int) string {
	return fmt.Sprintf(`"temperature": 0, "repeat_penalty": 100, "repeat_last_n": 8, "logit_bias": %s`, must(json.Marshal(scripted.Bias(ids...))))
}

// refused returns the parameter that the error names.
func refused(t *testing.T, response *http.Response, status int, phrase string) (param *string) {
	t.Helper()
	f := decode(response).Error
	if response.StatusCode != status || f == nil || f.Type == "" || !strings.Contains(f.Message, phrase) {
		t.Fatalf("got %s and %v; want %d with %q", response.Status, f, status, phrase)
	}
	return f.Param
}

// settle waits until the handler and its engine have no requests.
func settle(h *Handler) engine.Stats {
	for ; ; runtime.Gosched() {
		if s := h.engine.Stats(); len(h.places) == 0 && h.buffered.Load() == 0 && s.Running+s.Waiting == 0 {
			return s
		}
	}
}
