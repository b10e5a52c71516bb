package openai

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testing/scripted"
)

// long is a stream that a client can keep open by not reading it.
const long = `{"prompt": "a", "stream": true, "max_tokens": 100, "logit_bias": {"64": 100}}`

func TestWebPagesAndThoseWithoutTheKeyAreKeptOut(t *testing.T) {
	const key = "Authorization"
	public, keyed := open(t, Options{}), open(t, Options{APIKey: "secret"})
	for _, c := range []struct {
		site    *site
		path    string
		headers []string
		want    int
	}{
		{public, "/v1/models", []string{"Host", "127.0.0.1"}, 200},
		{public, "/v1/models", []string{"Host", "[::1]:80", key, "Bearer any"}, 200},
		{public, "/v1/models", []string{"Origin", "http://localhost:8080"}, 200},
		{public, texts, []string{"Origin", "http://localhost:3000"}, 403},
		{public, texts, []string{"Origin", "https://page.example"}, 403},
		{public, texts, []string{"Origin", "null"}, 403},
		{public, texts, []string{"Origin", "http://page.example:8080", "Host", "page.example:8080"}, 403},
		{public, "/metrics", []string{"Host", "localhost.page.example"}, 403},
		{keyed, texts, []string{key, "bearer secret", "Host", "models.example"}, 200},
		{keyed, texts, []string{key, "Bearer secret", "Origin", "https://page.example"}, 403},
		{keyed, texts, []string{key, "Bearer secre"}, 401},
		{keyed, texts, []string{key, "Basic secret"}, 401},
		{keyed, "/metrics", nil, 401},
		{keyed, "/v1/models", nil, 401},
		{keyed, "/health", []string{"Host", "models.example"}, 200},
	} {
		response := c.site.do(c.path, map[string]string{texts: `{"prompt": "a", "max_tokens": 1}`}[c.path], c.headers...)
		if response.Body.Close(); response.StatusCode != c.want || response.Header.Get("Access-Control-Allow-Origin") != "" {
			t.Errorf("%s with %q gave %s, want %d", c.path, c.headers, response.Status, c.want)
		}
	}
}

func TestNothingThatIsSaidIsLogged(t *testing.T) {
	var log bytes.Buffer
	s := open(t, Options{Logger: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))})
	for _, c := range [][2]string{
		{texts, `{"prompt": "private", "user": "private", ` + saying(scripted.Hello, scripted.End) + "}"},
		{chats, `{"messages": [{"role": "private", "content": "private"}]}`},
		{texts, `{"private": 1}`}, {texts, `{"prompt": "a", "model": "private"}`}, {"/private?private", "private"},
	} {
		s.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "http://localhost"+c[0], strings.NewReader(c[1])))
	}
	if got := log.String(); strings.Count(got, "msg=request") != 5 || strings.Contains(got, "private") || strings.Contains(got, "Hello") {
		t.Errorf("logged:\n%s", got)
	}
}

func TestALargeBodyIsRefusedBeforeItArrives(t *testing.T) {
	s := open(t, Options{})
	announced := s.raw("Content-Length: 999999999\r\n\r\n")
	refused(t, must(http.ReadResponse(bufio.NewReader(announced), nil)), http.StatusRequestEntityTooLarge, "limit")
	endless := s.raw("Transfer-Encoding: chunked\r\n\r\n")
	go fmt.Fprintf(endless, "%x\r\n%s", 1<<30, make([]byte, 2<<20))
	refused(t, must(http.ReadResponse(bufio.NewReader(endless), nil)), http.StatusRequestEntityTooLarge, "limit")
	s.buffered.Add(bufferedBodies * s.maxBody)
	refused(t, s.do(texts, long), http.StatusTooManyRequests, "try again")
}

func TestLargeBodiesTakeTurnsAndHoldUpNoSmallOne(t *testing.T) {
	s := open(t, Options{})
	large := `{"prompt": "a", "max_tokens": 1}` + strings.Repeat(" ", smallBody)
	for range largeBodies {
		s.preparing <- struct{}{}
	}
	s.post(texts, strings.TrimSpace(large))
	left, leave := context.WithCancel(t.Context())
	leave()
	recorder := httptest.NewRecorder()
	s.ServeHTTP(recorder, httptest.NewRequestWithContext(left, http.MethodPost, "http://localhost"+texts, strings.NewReader("?"+large)))
	refused(t, recorder.Result(), statusClientLeft, "left") // and not as bad JSON, since it was never parsed

	<-s.preparing
	s.do(texts, long+strings.Repeat(" ", smallBody)) // has no turn while it is answered
	s.post(texts, large)
}

func TestAFullQueueIsA429UntilAClientLeaves(t *testing.T) {
	s := open(t, Options{MaxRequests: 2})
	for range 3 {
		s.raw("Content-Length: 100\r\n\r\n{") // takes no place
	}
	first, second := s.do(texts, long), s.do(texts, long)
	third := s.raw("Content-Length: 100\r\n\r\n")
	busy := must(http.ReadResponse(bufio.NewReader(third), nil))
	if refused(t, busy, http.StatusTooManyRequests, "try again"); busy.Header.Get("Retry-After") == "" {
		t.Error("there is no Retry-After")
	}
	if health := s.do("/health", ""); health.Body.Close() != nil || health.StatusCode != http.StatusOK {
		t.Errorf("/health gave %s", health.Status)
	}
	for first.Body.Close(); len(s.places) == 2; {
		runtime.Gosched()
	}
	s.post(texts, `{"prompt": "a"}`)
	if all, done := events(second.Body); !done || textOf(all) != strings.Repeat("a", 100) {
		t.Errorf("the stalled client got %q", textOf(all))
	}
}

func TestSlowClientsAreCutOff(t *testing.T) {
	s := open(t, Options{Timeout: 50 * time.Millisecond})
	for _, start := range []string{"Content-Le", "Content-Length: 100\r\n\r\n{", fmt.Sprintf("Content-Length: %d\r\n\r\n%s", len(long), long)} {
		conn := must(s.listener.dial(t.Context(), "", ""))
		for text := "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n" + start; ; text = "" {
			if _, err := io.WriteString(conn, text); err != nil { // the server has hung up
				break
			}
		}
	}
	settle(s.Handler)
}

func TestDrainingFinishesTheRequestsThatHaveBegun(t *testing.T) {
	s := open(t, Options{})
	begun := s.do(texts, long)
	s.drain()
	<-s.listener.closed.Done()
	if all, done := events(begun.Body); !done || textOf(all) != strings.Repeat("a", 100) || s.wait() != nil {
		t.Errorf("got %q, and %v", textOf(all), s.wait())
	}
}

func TestDrainingDoesNotWaitForEver(t *testing.T) {
	s := openWith(t, scripted.Model(t), Options{Timeout: time.Hour}, 0)
	s.do(texts, long)
	if s.drain(); s.wait() != nil {
		t.Error(s.wait())
	}
	settle(s.Handler)
}

func TestAStreamThatFailsEndsWithTheError(t *testing.T) {
	s := open(t, Options{})
	s.listener.close()
	_ = s.wait()
	s.engine.Close()
	recorder := httptest.NewRecorder()
	s.ServeHTTP(recorder, httptest.NewRequest(http.MethodPost, "http://localhost"+texts, strings.NewReader(long)))
	if all, done := events(recorder.Body); done || all[len(all)-1].Error == nil {
		t.Errorf("got %+v", all)
	}
	recorder = httptest.NewRecorder()
	s.ServeHTTP(recorder, httptest.NewRequest(http.MethodGet, "http://localhost/health", nil))
	refused(t, recorder.Result(), http.StatusServiceUnavailable, "stopped")
}
