package openai

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"net/http"
	"time"

	"github.com/pkg/errors"
)

// An exchange is a request and its response, which is one JSON value or a stream of events.
type exchange struct {
	*http.Request
	w       http.ResponseWriter
	control *http.ResponseController
	timeout time.Duration
	started time.Time

	unread    bool // some of the body may be
	streaming bool
	status    int         // of the response or, if a stream fails, of that
	attrs     []slog.Attr // for the log
}

// newExchange starts the client's time. A writer that has no deadlines is in no danger from slow clients,
// so errors in setting them are dropped.
func newExchange(w http.ResponseWriter, r *http.Request, timeout time.Duration) *exchange {
	x := &exchange{
		Request: r, w: w, control: http.NewResponseController(w), timeout: timeout, started: time.Now(),
		unread: r.ContentLength != 0, status: http.StatusOK,
	}
	if x.unread {
		_ = x.control.SetReadDeadline(x.started.Add(timeout))
	}
	return x
}

func (x *exchange) allowWrite() { _ = x.control.SetWriteDeadline(time.Now().Add(x.timeout)) }

// liftDeadlines stops the client's time, while it is the one that waits.
func (x *exchange) liftDeadlines() {
	_, _ = x.control.SetReadDeadline(time.Time{}), x.control.SetWriteDeadline(time.Time{})
}

func (x *exchange) startStream() {
	x.w.Header().Set("Content-Type", "text/event-stream; charset=utf-8")
	x.w.Header().Set("Cache-Control", "no-cache")
	x.w.Header().Set("X-Accel-Buffering", "no") // or nginx holds the events back
	x.streaming = true
}

// send writes the response or, in a stream, one event.
func send[T any](x *exchange, value T) error {
	var data bytes.Buffer
	encoder := json.NewEncoder(&data)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	return x.write(data.String())
}

// write sends a line.
func (x *exchange) write(line string) error {
	if x.allowWrite(); x.streaming {
		line = "data: " + line + "\n"
	} else {
		x.w.Header().Set("Content-Type", "application/json")
		x.w.WriteHeader(x.status)
	}
	if _, err := x.w.Write([]byte(line)); err != nil || x.streaming && x.control.Flush() != nil {
		return errClientLeft
	}
	if x.streaming {
		x.liftDeadlines()
	}
	return nil
}

func (x *exchange) fail(err error) {
	f := failureOf(x.Context(), err)
	x.status, x.attrs = f.status, append(x.attrs, slog.String("code", f.Code))
	switch header := x.w.Header(); f.status {
	case http.StatusTooManyRequests:
		header.Set("Retry-After", "1")
	case http.StatusUnauthorized:
		header.Set("WWW-Authenticate", "Bearer")
	}
	if x.unread { // or net/http waits for the body before it answers
		x.w.Header().Set("Connection", "close")
	}
	if !errors.Is(err, errClientLeft) { // or else a write has failed
		_ = send(x, map[string]*failure{"error": f}) // there is nobody else to tell
	}
}
