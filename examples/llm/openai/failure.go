package openai

import (
	"context"
	"fmt"
	"net/http"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// statusClientLeft is what logs and metrics say of a request whose client went away, as nginx's do.
const statusClientLeft = 499

var errClientLeft = failuref(statusClientLeft, "client_left", "the client has left")

// A failure is an error as OpenAI's protocol has it.
type failure struct {
	status  int
	Message string  `json:"message"`
	Type    string  `json:"type"`
	Param   *string `json:"param"`
	Code    string  `json:"code"`
}

func (f *failure) Error() string { return f.Message }

func failuref(status int, code, format string, args ...any) *failure {
	f := &failure{status: status, Message: fmt.Sprintf(format, args...), Type: "invalid_request_error", Code: code}
	if status >= http.StatusInternalServerError {
		f.Type = "server_error"
	} else if status == http.StatusTooManyRequests {
		f.Type = "rate_limit_error"
	}
	return f
}

func (f *failure) about(param string) *failure {
	f.Param = &param
	return f
}

// badParam returns a 400 whose message starts with the parameter's name.
func badParam(param, code, format string, args ...any) *failure {
	return failuref(http.StatusBadRequest, code, "%s: %s", param, fmt.Sprintf(format, args...)).about(param)
}

// failureOf returns what to tell the client of a request about err.
func failureOf(ctx context.Context, err error) *failure {
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		err = context.Cause(ctx)
	}
	var f *failure
	switch {
	case errors.As(err, &f):
		return f
	case errors.Is(err, context.Canceled):
		return errClientLeft
	case errors.Is(err, device.ErrContextPoisoned), errors.Is(err, device.ErrClosed):
		return failuref(http.StatusServiceUnavailable, "unavailable", "%v", err)
	}
	return failuref(http.StatusInternalServerError, "internal_error", "%v", err)
}
