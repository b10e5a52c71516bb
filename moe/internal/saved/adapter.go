package saved

import (
	"maps"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
)

// Adapter is a [moe.Adapter] without its weights or its view.
type Adapter struct {
	Rank    int     `json:"rank"`
	Inputs  int     `json:"inputs"`
	Outputs int     `json:"outputs"`
	Experts int     `json:"experts"`
	Scale   float64 `json:"scale"`
}

// DescribeAdapters returns the configuration of a save that has adapters in place of layers.
func DescribeAdapters(adapters map[string]moe.Adapter) Config {
	c := Config{ModelType: ModelType, Version: Version, Adapters: map[string]Adapter{}}
	for name, a := range adapters {
		c.Adapters[name] = Adapter{a.Rank, a.Inputs, a.Outputs, a.Experts, a.Scale}
	}
	return c
}

// Blueprint returns the adapter without a source.
func (a Adapter) Blueprint() moe.Adapter {
	return moe.Adapter{Rank: a.Rank, Inputs: a.Inputs, Outputs: a.Outputs, Experts: a.Experts, Scale: a.Scale}
}

// AdapterNames checks the adapters, and returns their names in order.
func (c Config) AdapterNames() ([]string, error) {
	names := slices.Sorted(maps.Keys(c.Adapters))
	for _, name := range names {
		a := c.Adapters[name].Blueprint()
		a.Source = absent{}
		if err := a.Validate(); err != nil {
			return nil, errors.Wrapf(err, "adapter %.256q", name)
		}
	}
	return names, nil
}
