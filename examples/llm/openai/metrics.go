package openai

import (
	"net/http"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/sluice/sluice/examples/llm/engine"
)

type metrics struct {
	requests   *prometheus.CounterVec
	firstToken prometheus.Histogram
	handler    http.Handler
}

func newMetrics(e *engine.Engine) *metrics {
	registry := prometheus.NewRegistry()
	m := &metrics{
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "sluice_requests_total", Help: "Requests that have ended, by route and status.",
		}, []string{"route", "status"}),
		firstToken: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "sluice_first_token_seconds", Help: "Time from a request to its first token.", Buckets: prometheus.ExponentialBuckets(0.01, 2, 15),
		}),
		handler: promhttp.HandlerFor(registry, promhttp.HandlerOpts{}),
	}
	registry.MustRegister(m.requests, m.firstToken, prometheus.CollectorFunc(func(to chan<- prometheus.Metric) { collect(e.Stats(), to) }),
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

func (m *metrics) count(route string, status int) {
	m.requests.WithLabelValues(route, strconv.Itoa(status)).Inc()
}

func (m *metrics) serve(x *exchange) error {
	x.allowWrite()
	m.handler.ServeHTTP(x.w, x.Request)
	return nil
}

func collect(s engine.Stats, to chan<- prometheus.Metric) {
	put := func(kind prometheus.ValueType, name, help string, value float64) {
		to <- prometheus.MustNewConstMetric(prometheus.NewDesc("sluice_"+name, help, nil, nil), kind, value)
	}
	gauge := func(name, help string, value int) { put(prometheus.GaugeValue, name, help, float64(value)) }
	counter := func(name, help string, value int) { put(prometheus.CounterValue, name+"_total", help, float64(value)) }

	gauge("requests_running", "Requests that have KV memory.", s.Running)
	gauge("requests_waiting", "Requests that wait for it.", s.Waiting)
	counter("steps", "Runs of the model.", s.Steps)
	counter("prompt_tokens", "Tokens of prompts that were read.", s.PromptTokens)
	counter("cached_tokens", "Tokens of prompts that were cached.", s.CachedTokens)
	counter("generated_tokens", "Tokens that were generated.", s.GeneratedTokens)
	counter("preemptions", "Times that a request gave up its KV memory.", s.Preemptions)
	gauge("kv_limit_bytes", "KV memory that requests and the prefix cache share.", s.KVMemory)
	gauge("kv_running_bytes", "KV memory of running requests.", s.KVBytes)
	gauge("kv_cached_bytes", "KV memory of the prefix cache.", s.CacheBytes)

	cache := s.Runtime.Cache
	counter("expert_hits", "Experts that were on the device when needed.", cache.Hits)
	counter("expert_misses", "Experts that were not.", cache.Misses)
	put(prometheus.GaugeValue, "expert_hit_ratio", "The share of hits since the start.", float64(cache.Hits)/float64(max(cache.Hits+cache.Misses, 1)))
	counter("expert_moved_bytes", "Bytes of experts moved to the device.", cache.BytesLoaded)
	counter("expert_read_bytes", "Of those, bytes that did not come from the host tier.", cache.Source.Bytes)
	gauge("expert_arena_bytes", "Device memory for experts.", s.Runtime.ArenaBytes)
	gauge("device_bytes", "Device memory in all, without the driver's own.", s.Runtime.DeviceBytes)
	gauge("pinned_bytes", "Host memory that is pinned.", s.Runtime.PinnedBytes)
}
