package hub

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/textfile"
)

// patience says when to give up on the hub.
type patience struct {
	stall    time.Duration // the longest silence
	pause    time.Duration // before the first retry; each later one doubles it
	attempts int           // in a row that bring nothing
}

func usualPatience() patience {
	p := patience{stall: 30 * time.Second, pause: 500 * time.Millisecond, attempts: 6}
	for _, name := range []string{"HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"} {
		seconds, _ := strconv.ParseInt(os.Getenv(name), 10, 32)
		p.stall = max(p.stall, time.Duration(seconds)*time.Second)
	}
	return p
}

func (p patience) brief() patience { return patience{stall: min(p.stall, 3*time.Second), attempts: 1} }

// A client talks to the hub about one model.
type client struct {
	patience
	http     *http.Client
	endpoint *url.URL
	repo     string
	token    string
	logf     func(format string, args ...any)
}

func newClient(repo string, p patience, logf func(string, ...any)) (*client, error) {
	endpoint, err := url.Parse(strings.TrimSpace(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co")))
	if err != nil || endpoint.Host == "" || endpoint.Scheme != "https" && endpoint.Scheme != "http" {
		return nil, errors.New("HF_ENDPOINT must be an address that starts with https:// or http://")
	}
	c := &client{patience: p, endpoint: endpoint, repo: repo, token: findToken(), logf: logf}
	c.http = &http.Client{CheckRedirect: func(next *http.Request, before []*http.Request) error {
		const maxRedirects = 10
		c.authorize(next)
		if len(before) > maxRedirects || next.Method == http.MethodHead && next.Response.Header.Get(linkedHash) != "" {
			return http.ErrUseLastResponse
		}
		return nil
	}}
	return c, nil
}

func findToken() string {
	const maxTokenBytes = 4 << 10
	if token := strings.TrimSpace(cmp.Or(os.Getenv("HF_TOKEN"), os.Getenv("HUGGING_FACE_HUB_TOKEN"))); token != "" {
		return token
	}
	home, _ := homeFolder()
	token, _ := textfile.Read(cmp.Or(fromEnvironment("HF_TOKEN_PATH"), filepath.Join(home, "token")), maxTokenBytes)
	return strings.TrimSpace(string(token))
}

// authorize gives the token to the endpoint alone. Package http would pass it on to subdomains and other ports.
func (c *client) authorize(r *http.Request) {
	r.Header.Del("Authorization")
	if c.token != "" && r.URL.Scheme == c.endpoint.Scheme && r.URL.Host == c.endpoint.Host {
		r.Header.Set("Authorization", "Bearer "+c.token)
	}
}

// A transient error may be gone at the next attempt.
type transient struct {
	error
	wait     time.Duration // that the server asks for
	advanced bool          // the attempt brought something
}

func (t *transient) Unwrap() error { return t.error }

func (c *client) retry(ctx context.Context, attempt func() error) error {
	for failures := 0; ; {
		var t *transient
		if err := attempt(); ctx.Err() != nil {
			return ctx.Err()
		} else if !errors.As(err, &t) {
			return err
		}
		if failures++; t.advanced {
			failures = 1
		}
		if failures >= c.attempts {
			return t
		}
		wait := max(c.pause<<(failures-1), min(t.wait, time.Minute))
		c.logf("%v; trying again in %v", t, wait)
		if err := sleep(ctx, wait); err != nil {
			return err
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}

// send makes one request, and gives use the response unless that is an error. A silence ends it.
func (c *client) send(ctx context.Context, method string, address *url.URL, byteRange string, use func(*http.Response) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silent := errors.Errorf("no answer for %v", c.stall)
	watch := time.AfterFunc(c.stall, func() { cancel(silent) })
	defer watch.Stop()
	r, err := http.NewRequestWithContext(ctx, method, address.String(), nil)
	if err != nil {
		return err
	}
	r.Header = http.Header{"User-Agent": {"sluice"}, "Accept-Encoding": {"identity"}}
	if c.authorize(r); byteRange != "" {
		r.Header.Set("Range", "bytes="+byteRange)
	}
	broken := func(err error) error {
		if inner := new(url.Error); errors.As(err, &inner) {
			err = inner.Err // without the address, which may be signed
		}
		return &transient{error: errors.Wrap(cmp.Or(context.Cause(ctx), err), c.endpoint.Host)}
	}
	response, err := c.http.Do(r)
	if err != nil {
		return broken(err)
	}
	defer response.Body.Close()
	if err := c.check(response); err != nil {
		return err
	}
	watch.Stop()
	response.Body = &watchedBody{response.Body, watch, c.stall, broken}
	return use(response)
}

// A watchedBody runs a timer while it waits for the server.
type watchedBody struct {
	io.ReadCloser
	watch  *time.Timer
	stall  time.Duration
	broken func(error) error
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.watch.Reset(b.stall)
	defer b.watch.Stop()
	n, err := b.ReadCloser.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = b.broken(err)
	}
	return n, err
}

// check turns a status into an error.
func (c *client) check(r *http.Response) error {
	status, advice := r.StatusCode, "set HF_TOKEN"
	if c.token != "" {
		advice = "check HF_TOKEN"
	}
	answer := printable(fmt.Sprintf("%s answers %d %.200s", c.endpoint.Host, status, cmp.Or(r.Header.Get("X-Error-Message"), http.StatusText(status))))
	switch {
	case status < http.StatusMultipleChoices, r.Request.Method == http.MethodHead && status < http.StatusBadRequest && r.Header.Get(linkedHash) != "":
		return nil
	case r.Header.Get("X-Error-Code") == "GatedRepo":
		return fmt.Errorf("%w: ask for access at %s, and %s", ErrGated, c.endpoint.JoinPath(c.repo).Redacted(), advice)
	case status == http.StatusUnauthorized, status == http.StatusForbidden, status == http.StatusNotFound:
		return fmt.Errorf("%w as a path, and %s (if the model is private, %s)", ErrNotFound, answer, advice)
	case status == http.StatusRequestTimeout, status == http.StatusTooManyRequests, status >= http.StatusInternalServerError && status != http.StatusNotImplemented:
		seconds, _ := strconv.ParseInt(r.Header.Get("Retry-After"), 10, 32)
		return &transient{error: errors.New(answer), wait: time.Duration(seconds) * time.Second}
	}
	return errors.New(answer)
}

// printable keeps a server's words from steering the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, text)
}
