package openai

import (
	"io"
	"net/http"
	"os"

	"github.com/pkg/errors"
)

const (
	// bufferedBodies is how many bodies of the largest size may be arriving at once.
	bufferedBodies = 64
	// Making a prompt can take a hundred times a body's memory, and a core from the engine. So only
	// largeBodies of over smallBody bytes are made into prompts at once.
	largeBodies, smallBody = 2, 32 << 10
)

// A preparer makes a request's parameters into a prompt, and returns the function that answers it.
type preparer func(*exchange, *object) (answer func() error, err error)

var errBusy = failuref(http.StatusTooManyRequests, "rate_limit_exceeded", "the server has as many requests as it takes: try again shortly")

// admitted serves a request that there is room for. It has a place only once its body is whole, so that
// slow senders keep nobody out.
func (h *Handler) admitted(prepare preparer) func(*exchange) error {
	return func(x *exchange) error {
		if len(h.places) == cap(h.places) {
			return errBusy
		}
		body, err := h.readBody(x)
		if err != nil {
			return err
		}
		select {
		case h.places <- struct{}{}:
			defer func() { <-h.places }()
		default:
			return errBusy
		}
		answer, err := h.prepareInTurn(x, body, prepare)
		if err != nil {
			return err
		}
		return answer()
	}
}

func (h *Handler) prepareInTurn(x *exchange, body []byte, prepare preparer) (answer func() error, err error) {
	if len(body) > smallBody {
		select {
		case h.preparing <- struct{}{}:
			defer func() { <-h.preparing }()
		case <-x.Context().Done():
			return nil, x.Context().Err()
		}
	}
	params, err := parseBody(body)
	if err != nil {
		return nil, err
	}
	return prepare(x, params)
}

func (h *Handler) readBody(x *exchange) ([]byte, error) {
	tooLarge := failuref(http.StatusRequestEntityTooLarge, "request_too_large", "the body is over the limit of %d bytes", h.maxBody)
	if x.ContentLength > h.maxBody {
		return nil, tooLarge
	}
	counted := &countedReader{Reader: io.LimitReader(x.Body, h.maxBody+1), h: h}
	defer func() { h.buffered.Add(-counted.bytes) }()
	body, err := io.ReadAll(counted)
	switch {
	case counted.bytes > h.maxBody:
		return nil, tooLarge
	case errors.Is(err, errBusy):
		return nil, err
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil, failuref(http.StatusRequestTimeout, "request_timeout", "the body did not arrive within %v", h.opts.Timeout)
	case err != nil:
		return nil, failuref(http.StatusBadRequest, "invalid_json", "reading the body: %v", err)
	}
	x.unread = false
	x.liftDeadlines()
	return body, nil
}

// A countedReader counts its bytes among those that the handler has buffered.
type countedReader struct {
	io.Reader
	h     *Handler
	bytes int64
}

func (r *countedReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if r.bytes += int64(n); r.h.buffered.Add(int64(n)) > bufferedBodies*r.h.maxBody {
		return n, errBusy
	}
	return n, err
}
