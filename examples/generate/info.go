package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/engine"
)

// summary is what -info finds out, and prints as it is with -json.
type summary struct {
	Name       string `json:"name"`
	Family     string `json:"family"`
	Hidden     int    `json:"hidden"`
	Vocabulary int    `json:"vocabulary"`
	MaxContext int    `json:"max_context"`
	Layers     int    `json:"layers"`
	MoELayers  int    `json:"moe_layers"`
	Experts    int    `json:"experts"`
	TopK       int    `json:"top_k"`
	Tokenizer  string `json:"tokenizer"`

	TypeBytes map[string]int `json:"type_bytes"`

	Device      string `json:"device"`
	Context     int    `json:"context"`
	DenseBytes  int    `json:"dense_bytes"`
	KVBytes     int    `json:"kv_bytes"`
	ExpertBytes int    `json:"expert_bytes"`
	ArenaBytes  int    `json:"arena_bytes"`
	HostBytes   int    `json:"host_bytes"`
	SlotBytes   int    `json:"slot_bytes"`
}

// describe prints the model and its memory plan, from headers alone. A model that does not fit is printed
// too, as the plan shows what to cut, and is then an error.
func (s *session) describe() error {
	if err := s.openRuntime(); err != nil {
		return err
	}
	if s.loading = s.ckpt.Options(s.completionContext(0)); s.chat {
		s.loading = s.ckpt.Options(engine.DefaultContext)
	}
	d, err := llm.Describe(s.rt, s.ckpt.Checkpoint, s.loading)
	if err != nil && !errors.Is(err, device.ErrOutOfMemory) {
		return err
	}
	if s.json {
		return cmp.Or(writeJSON(s.Out, s.summarize(d)), err)
	}
	return cmp.Or(s.printSummary(s.summarize(d)), err)
}

func (s *session) summarize(d llm.Description) summary {
	config := s.ckpt.Config()
	m := summary{
		Name: s.ckpt.Name, Family: config.Family, Hidden: config.Hidden, Vocabulary: config.Vocabulary, MaxContext: config.Context,
		Layers: len(d.Layers), Tokenizer: s.describeTokenizer(), TypeBytes: map[string]int{},
		Device: s.rt.Info().Name, Context: d.Context, DenseBytes: d.DenseBytes, KVBytes: d.KVBytes,
		ExpertBytes: d.Plan.ExpertBytes, ArenaBytes: d.Plan.ArenaBytes, HostBytes: d.Plan.HostBytes, SlotBytes: d.Plan.SlotBytes,
	}
	for _, l := range d.Layers {
		if l.Experts > 0 {
			m.MoELayers, m.Experts, m.TopK = m.MoELayers+1, l.Experts, l.Router.TopK
		}
	}
	for _, usage := range s.ckpt.Types() {
		m.TypeBytes[usage.Type.String()] = usage.Bytes
	}
	return m
}

func (s *session) describeTokenizer() string {
	switch tok, err := s.files.Tokenizer(); {
	case err != nil:
		return fmt.Sprintf("only -ids will work: %v", err)
	case tok.Template().Source == "":
		return "supported; no chat template"
	default:
		return "supported, with a chat template"
	}
}

func (s *session) printSummary(m summary) error {
	var types []string
	for _, name := range slices.Sorted(maps.Keys(m.TypeBytes)) {
		types = append(types, name+" "+cli.Size(m.TypeBytes[name]))
	}
	tab := newTable(s.Out)
	tab.row("model", "%s (%s)", m.Name, m.Family)
	tab.row("shape", "%d layers, hidden %d, vocabulary %d, context %d", m.Layers, m.Hidden, m.Vocabulary, m.MaxContext)
	tab.row("experts", "%d in each of %d layers, top-%d; %s in all", m.Experts, m.MoELayers, m.TopK, cli.Size(m.ExpertBytes))
	tab.row("types", "%s", strings.Join(types, ", "))
	tab.row("tokenizer", "%s", m.Tokenizer)
	tab.row("sampler", "%s", samplingFlags(s.sampling))
	tab.row("", "")
	tab.row("device", "%s", m.Device)
	tab.row("dense weights", "%s", cli.Size(m.DenseBytes))
	tab.row("KV cache", "%s for %d tokens", cli.Size(m.KVBytes), m.Context)
	tab.row("expert arena", "up to %s, %.0f%% of the experts (-expert-memory %v)", cli.Size(m.ArenaBytes), percent(m.ArenaBytes, m.ExpertBytes), &s.ExpertMemory)
	tab.row("host tier", "%s (-host-memory %v)", cli.Size(m.HostBytes), &s.HostMemory)
	tab.row("device memory", "%s, and scratch", cli.Size(m.DenseBytes+m.KVBytes+m.ArenaBytes))
	tab.row("smallest budget", "-expert-memory %d (one expert, %s), for %s of device memory and scratch",
		m.SlotBytes, cli.Size(m.SlotBytes), cli.Size(m.DenseBytes+m.KVBytes+m.SlotBytes))
	return tab.Flush()
}
