package train

import (
	"crypto/rand"
	"unicode/utf8"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/internal/saved"
)

// NewAdapters is [New] for a store of low-rank adapters, by name. It keeps no View. The optimiser is
// lazy for them as it is for experts.
func NewAdapters(dir string, optimizer Optimizer, adapters map[string]moe.Adapter) (*Store, error) {
	if optimizer == nil || len(adapters) == 0 {
		return nil, errors.New("a store needs an optimiser and at least one adapter")
	}
	for name, a := range adapters {
		if name == "" || len(name) > maxNameBytes || !utf8.ValidString(name) {
			return nil, errors.Errorf("an adapter needs a name of up to %d bytes of UTF-8, not %.64q", maxNameBytes, name)
		}
		if err := a.Validate(); err != nil {
			return nil, errors.Wrap(err, name)
		}
	}
	s, err := plan(osDisk{}, saved.DescribeAdapters(adapters), optimizer.rule())
	if err != nil {
		return nil, err
	}
	s.run = rand.Text()
	return s.start(dir, func() error {
		for _, a := range s.adapters {
			if err := a.fill(adapters[a.name].Source, moe.FFN{Up: moe.F32, Down: moe.F32}); err != nil {
				return errors.Wrap(err, a.name)
			}
		}
		return nil
	})
}

// An adapter is a stack of experts that have two parts.
type adapter struct {
	*experts
	name string
}

func (s *Store) placeAdapter(name string, a saved.Adapter) {
	factors := &stack{work: &s.work, experts: a.Experts}
	place := func(suffix string, rows, cols int) *part {
		return &part{work: &s.work, rows: rows, cols: cols, weights: s.work.place(name+suffix, safetensors.F32, a.Experts, rows, cols)}
	}
	factors.parts[moe.AdapterA], factors.parts[moe.AdapterB] = place(".lora_A", a.Rank, a.Inputs), place(".lora_B", a.Outputs, a.Rank)
	s.adapters = append(s.adapters, adapter{placeExperts(factors, name, s.rule, s.gate), name})
}

// Adapters describes the store's adapters, for a runtime to load. Close the runtime before the store.
func (s *Store) Adapters() map[string]moe.Adapter {
	all := make(map[string]moe.Adapter, len(s.adapters))
	for _, a := range s.adapters {
		described := s.config.Adapters[a.name].Blueprint()
		described.Source = a.experts
		all[a.name] = described
	}
	return all
}
