// Package openai serves an [engine.Engine] over HTTP, in OpenAI's protocol. docs/serve.md describes what
// clients see.
package openai

import (
	"cmp"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/examples/llm/sample"
)

// DefaultQueue is how many requests beyond a batch a handler takes, unless told.
const DefaultQueue = 64

// Options tunes a handler. The zero value serves only requests for a loopback host.
type Options struct {
	// Names are those that requests may call the model by, in any case. The first is the one that is listed.
	Names []string
	// APIKey, if set, must be the bearer token of every request but those for /health.
	APIKey string
	// MaxRequests is how many may run or wait at once. Others get a 429.
	MaxRequests int
	// Timeout is how long a client may take to send its request, or to take one write; by default 30 s.
	Timeout time.Duration
	// Logger gets a line for each request, which has nothing that the client wrote or the model replied.
	Logger *slog.Logger
}

// A Handler is an [http.Handler] for one engine. It keeps nothing from one request for the next.
type Handler struct {
	engine   *engine.Engine
	opts     Options
	sampling sample.Config // the model's own
	started  time.Time
	routes   map[string]route
	metrics  *metrics

	maxBody   int64
	buffered  atomic.Int64  // bytes of the bodies that are arriving
	places    chan struct{} // has a value for each request that runs or waits
	preparing chan struct{} // and for each large body that is being made into a prompt
}

type route struct {
	method string
	serve  func(*exchange) error
}

const modelRoute = "/v1/models/{model}"

// NewHandler returns the handler for an engine, which stays the caller's to close.
func NewHandler(e *engine.Engine, opts Options) *Handler {
	if len(opts.Names) == 0 {
		opts.Names = []string{"model"}
	}
	opts.Timeout, opts.Logger = cmp.Or(opts.Timeout, 30*time.Second), cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	h := &Handler{
		engine: e, opts: opts, started: time.Now(), metrics: newMetrics(e),
		maxBody:   1<<20 + 64*int64(e.Context()), // far more than a prompt that fits takes
		places:    make(chan struct{}, cmp.Or(opts.MaxRequests, engine.DefaultBatch+DefaultQueue)),
		preparing: make(chan struct{}, largeBodies),
	}
	h.sampling, _ = e.Files().Sampling()
	h.routes = map[string]route{
		"/health":              {http.MethodGet, h.health},
		"/metrics":             {http.MethodGet, h.metrics.serve},
		"/v1/models":           {http.MethodGet, h.listModels},
		modelRoute:             {http.MethodGet, h.showModel},
		"/v1/completions":      {http.MethodPost, h.admitted(h.complete)},
		"/v1/chat/completions": {http.MethodPost, h.admitted(h.chat)},
	}
	return h
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	x := newExchange(w, r, h.opts.Timeout)
	name := r.URL.Path
	if strings.HasPrefix(name, "/v1/models/") {
		name = modelRoute
	}
	to, found := h.routes[name]
	if !found {
		name = "other"
	}
	err := h.checkAccess(r)
	switch {
	case err != nil:
	case !found:
		err = failuref(http.StatusNotFound, "unknown_url", "there is no %.200s; a client's base URL ends in /v1", r.URL.Path)
	case r.Method != to.method && (r.Method != http.MethodHead || to.method != http.MethodGet):
		w.Header().Set("Allow", to.method)
		err = failuref(http.StatusMethodNotAllowed, "method_not_allowed", "%s takes %s", name, to.method)
	default:
		err = to.serve(x)
	}
	if err != nil {
		x.fail(err)
	}
	x.allowWrite() // for what net/http has yet to send
	h.record(name, x)
}

// record counts a request, and logs it unless it is a probe that went well.
func (h *Handler) record(route string, x *exchange) {
	h.metrics.count(route, x.status)
	if x.status == http.StatusOK && (route == "/health" || route == "/metrics") {
		return
	}
	attrs := []slog.Attr{slog.String("route", route), slog.Int("status", x.status), slog.Duration("took", time.Since(x.started).Round(time.Millisecond))}
	h.opts.Logger.LogAttrs(x.Context(), slog.LevelInfo, "request", append(attrs, x.attrs...)...)
}

func (h *Handler) health(x *exchange) error {
	if err := h.engine.Err(); err != nil {
		return failuref(http.StatusServiceUnavailable, "unavailable", "the engine has stopped")
	}
	return send(x, map[string]string{"status": "ok"})
}

type model struct {
	ID      string `json:"id"`
	Object  string `json:"object"`
	Created int64  `json:"created"`
	OwnedBy string `json:"owned_by"`
	Context int    `json:"max_model_len"`
}

func (h *Handler) model() model {
	return model{h.opts.Names[0], "model", h.started.Unix(), "sluice", h.engine.Context()}
}

func (h *Handler) listModels(x *exchange) error {
	return send(x, struct {
		Object string  `json:"object"`
		Data   []model `json:"data"`
	}{"list", []model{h.model()}})
}

func (h *Handler) showModel(x *exchange) error {
	if err := h.checkModel(strings.TrimPrefix(x.URL.Path, "/v1/models/")); err != nil {
		return err
	}
	return send(x, h.model())
}

func (h *Handler) checkModel(name string) error {
	if name == "" || slices.ContainsFunc(h.opts.Names, func(own string) bool { return strings.EqualFold(own, name) }) {
		return nil
	}
	return failuref(http.StatusNotFound, "model_not_found", "model %.200q is not served here, but %q is", name, h.opts.Names[0]).about("model")
}
