package main

import (
	"encoding/json"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/ops"
)

// result is what -json prints for a turn.
type result struct {
	PromptIDs []int  `json:"prompt_ids"`
	IDs       []int  `json:"ids"`
	Text      string `json:"text"`
	Reasoning string `json:"reasoning,omitempty"`
	Stop      string `json:"stop"`
	Device    string `json:"device"`
	Seed      uint64 `json:"seed"`

	PrefillRate  float64 `json:"prefill_tok_s"`
	DecodeRate   float64 `json:"decode_tok_s"`
	Load         float64 `json:"load_s"`
	FirstToken   float64 `json:"first_token_s"`
	ReusedTokens int     `json:"reused_tokens"`

	Stats flatStats `json:"stats"`
}

// flatStats is ops.Stats with the cache's counters at the top.
type flatStats struct {
	memory.CacheStats
	ArenaBytes      int                   `json:"arena_bytes"`
	DeviceBytes     int                   `json:"device_bytes"`
	PeakDeviceBytes int                   `json:"peak_device_bytes"`
	PinnedBytes     int                   `json:"pinned_bytes"`
	Heap            memory.HeapStats      `json:"heap"`
	Workspace       memory.WorkspaceStats `json:"workspace"`
}

func flatten(s ops.Stats) flatStats {
	return flatStats{s.Cache, s.ArenaBytes, s.DeviceBytes, s.PeakDeviceBytes, s.PinnedBytes, s.Heap, s.Workspace}
}

func (s *session) printJSON(t *turn) error {
	r := result{
		PromptIDs: t.prompt, IDs: append([]int{}, t.ids...), Text: t.text.String(), Reasoning: t.reasoning.String(), Stop: string(t.stop), Device: s.rt.Info().Name,
		Seed: s.sampling.Seed, PrefillRate: t.prefill.perSecond(), DecodeRate: t.decode.perSecond(), Load: s.loadTime.Seconds(),
		ReusedTokens: t.reused, Stats: flatten(s.rt.Stats()),
	}
	if len(t.ids) > 0 {
		r.FirstToken = t.firstToken.Sub(s.started).Seconds()
	}
	return writeJSON(s.Out, r)
}

func writeJSON[T any](w io.Writer, value T) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

var stopRemarks = map[engine.Finish]string{
	engine.FullContext: "; the context is full",
	interrupted:        "; interrupted",
}

// report sums up the run on standard error.
func (s *session) report(t *turn) error {
	stats := s.rt.Stats()
	cache := stats.Cache
	tab := newTable(s.Err)
	fmt.Fprintln(tab)
	tab.row("device", "%s; loaded %s in %.2f s", s.rt.Info().Name, s.ckpt.Name, s.loadTime.Seconds())
	reuse := ""
	if t.reused > 0 {
		reuse = fmt.Sprintf("; %d more were in the KV cache", t.reused)
	}
	tab.row("prompt", "%d tokens at %.1f tok/s%s", t.prefill.tokens, t.prefill.perSecond(), reuse)
	tab.row("decode", "%d tokens at %.1f tok/s%s", len(t.ids), t.decode.perSecond(), stopRemarks[t.stop])
	tab.row("sampler", "%s", samplingFlags(s.sampling))
	tab.row("experts", "%.1f%% hit rate (%d hits, %d misses); %s moved",
		percent(cache.Hits, cache.Hits+cache.Misses), cache.Hits, cache.Misses, cli.Size(cache.BytesLoaded))
	tab.row("memory", "%s on the device at most, of which %s for experts; %s pinned",
		cli.Size(stats.PeakDeviceBytes), cli.Size(stats.ArenaBytes), cli.Size(stats.PinnedBytes))
	if _, err := s.files.Tokenizer(); err != nil {
		tab.row("no text", "%v", err)
	}
	return tab.Flush()
}

func percent(part, whole int) float64 { return 100 * float64(part) / float64(max(whole, 1)) }

// A table is rows of a label and its text. Errors surface in Flush.
type table struct{ *tabwriter.Writer }

func newTable(w io.Writer) table { return table{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

func (t table) row(label, format string, args ...any) {
	fmt.Fprintf(t, "%s\t%s\n", label, fmt.Sprintf(format, args...))
}
