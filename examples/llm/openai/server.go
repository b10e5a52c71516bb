package openai

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/pkg/errors"
)

var errShuttingDown = failuref(http.StatusServiceUnavailable, "unavailable", "the server is shutting down")

// Serve serves on l, and closes it. Once ctx ends it takes no more requests, and gives those that it has
// so long to drain. It fails if the engine stops, as when its device is lost.
func (h *Handler) Serve(ctx context.Context, l net.Listener, drain time.Duration) (err error) {
	requests, cutShort := context.WithCancelCause(context.WithoutCancel(ctx))
	defer cutShort(nil)
	server := &http.Server{
		Handler: h, BaseContext: func(net.Listener) context.Context { return requests },
		ReadHeaderTimeout: h.opts.Timeout, WriteTimeout: h.opts.Timeout, MaxHeaderBytes: 64 << 10,
		IdleTimeout: 2 * time.Minute, // longer than load balancers keep a connection
		ErrorLog:    slog.NewLogLogger(h.opts.Logger.Handler(), slog.LevelWarn),
	}
	defer server.Close()
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()

	shutDown := func(limit time.Duration) bool {
		wait, cancel := context.WithTimeout(context.Background(), limit)
		defer cancel()
		return server.Shutdown(wait) == nil
	}
	select {
	case err = <-failed:
	case <-h.engine.Done():
	case <-ctx.Done():
		if h.opts.Logger.Info("draining", "requests", len(h.places)); !shutDown(drain) {
			h.opts.Logger.Warn("cutting short what has not drained", "requests", len(h.places))
		}
	}
	if h.engine.Err() == nil { // or else its error is the one to tell
		cutShort(errShuttingDown)
	}
	shutDown(time.Second) // for the errors to be sent
	if stopped := h.engine.Err(); stopped != nil {
		return errors.Wrap(stopped, "the engine has stopped")
	}
	return err
}
