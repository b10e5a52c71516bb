// Package saved defines the files of a folder that package train saves, and that package
// checkpoint opens.
package saved

import (
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
)

const (
	// ModelType marks a config.json as ours.
	ModelType = "sluice"
	// Version is the format's. It rises with any change that an older reader would misread.
	Version = 2
	// MaxLayers is the most that a checkpoint may have.
	MaxLayers = 1024

	maxBytes = 2 << 20
)

// Config is the whole of config.json. Nothing in it changes as a model trains, so a save can replace its
// predecessor by renaming the tensors' file alone.
type Config struct {
	ModelType  string  `json:"model_type"`
	Version    int     `json:"format_version"`
	Hidden     int     `json:"hidden_size"` // of the first layer
	LayerCount int     `json:"num_hidden_layers"`
	Layers     []Layer `json:"layers"`

	Adapters map[string]Adapter `json:"adapters,omitempty"` // a save has these or layers
}

// Layer is a [moe.Layer] without its weights.
type Layer struct {
	Hidden     int     `json:"hidden_size"`
	Experts    int     `json:"num_experts"`
	FFN        *FFN    `json:"expert,omitempty"`
	Router     *Router `json:"router,omitempty"`
	Shared     *FFN    `json:"shared_expert,omitempty"`
	SharedGate bool    `json:"shared_expert_gate,omitempty"`
}

// FFN is a [moe.FFN] of float32.
type FFN struct {
	Width      int     `json:"width"`
	Activation string  `json:"activation"`
	Plain      bool    `json:"plain,omitempty"`
	Biased     bool    `json:"biased,omitempty"`
	Alpha      float32 `json:"alpha,omitempty"`
	Limit      float32 `json:"limit,omitempty"`
}

// Router is the rule of a [moe.Router].
type Router struct {
	TopK      int     `json:"top_k"`
	Scoring   string  `json:"scoring"`
	Normalize bool    `json:"normalize,omitempty"`
	Scale     float32 `json:"scale,omitempty"`
	Groups    int     `json:"groups,omitempty"`
	TopGroups int     `json:"top_groups,omitempty"`
	GroupBest int     `json:"group_best,omitempty"`
}

var (
	scorings    = []string{moe.Softmax: "softmax", moe.Sigmoid: "sigmoid", moe.SqrtSoftplus: "sqrt_softplus"}
	activations = []string{
		moe.SiLU: "silu", moe.GELU: "gelu", moe.GELUTanh: "gelu_tanh", moe.ReLU: "relu", moe.ClampedSwiGLU: "clamped_swiglu",
		moe.ClampedSiLU: "clamped_silu",
	}
)

// CheckVersion returns an error unless this build can read the given version of the format.
func CheckVersion(version int) error {
	switch {
	case version > Version:
		return errors.Errorf("the save has format version %d, and this Sluice reads up to %d: use a newer one", version, Version)
	case version < 1:
		return errors.New("the save has no format version")
	}
	return nil
}

// Read reads a config.json, as whatever editor last saved it. [Config.Blueprints] checks its layers.
func Read(r io.ReaderAt) (Config, error) {
	text, err := io.ReadAll(io.NewSectionReader(r, 0, maxBytes+1))
	if err != nil {
		return Config{}, errors.WithStack(err)
	}
	if len(text) > maxBytes {
		return Config{}, errors.Errorf("it is over the limit of %d bytes", maxBytes)
	}
	var c Config
	err = json.Unmarshal(bytes.TrimPrefix(text, []byte("\ufeff")), &c)
	// Another model or version may give any key another type, so those are the better errors.
	if err != nil && !errors.As(err, new(*json.UnmarshalTypeError)) {
		return Config{}, errors.WithStack(err)
	}
	if c.ModelType != ModelType {
		return Config{}, errors.Errorf("it describes a model of type %.64q, not a save of Sluice's", c.ModelType)
	}
	return c, cmp.Or(CheckVersion(c.Version), errors.WithStack(err))
}

// Describe returns the configuration of one or more valid layers.
func Describe(layers []moe.Layer) Config {
	c := Config{ModelType: ModelType, Version: Version, Hidden: layers[0].Hidden, LayerCount: len(layers)}
	for _, m := range layers {
		l, r := Layer{Hidden: m.Hidden, Experts: m.Experts}, m.Router
		if m.Experts > 0 {
			l.FFN = describeFFN(m.FFN)
			l.Router = &Router{r.TopK, scorings[r.Scoring], r.Normalize, r.Scale, r.Groups, r.TopGroups, r.GroupBest}
		}
		if m.Shared != nil {
			l.Shared, l.SharedGate = describeFFN(m.Shared.FFN), m.Shared.Gate.Data != nil
		}
		c.Layers = append(c.Layers, l)
	}
	return c
}

func describeFFN(f moe.FFN) *FFN {
	return &FFN{f.Width, activations[f.Activation], f.Plain, f.Biased, f.Alpha, f.Limit}
}

// Blueprints returns the layers, valid but for their sources and weights, which they lack.
func (c Config) Blueprints() ([]moe.Layer, error) {
	if err := CheckVersion(c.Version); err != nil {
		return nil, err
	}
	if len(c.Adapters) > 0 && len(c.Layers) == 0 {
		return nil, nil
	}
	if n := len(c.Layers); n != c.LayerCount || n < 1 || n > MaxLayers {
		return nil, errors.Errorf("the configuration describes %d layers and counts %d: there must be from 1 to %d", n, c.LayerCount, MaxLayers)
	}
	layers := make([]moe.Layer, len(c.Layers))
	for i, l := range c.Layers {
		var err error
		if layers[i], err = l.blueprint(); err != nil {
			return nil, errors.Wrapf(err, "layer %d", i)
		}
	}
	if c.Hidden != layers[0].Hidden {
		return nil, errors.Errorf("hidden_size is %d, but the first layer's is %d", c.Hidden, layers[0].Hidden)
	}
	return layers, nil
}

// blueprint leaves it to Validate to refuse what is unknown or missing.
func (l Layer) blueprint() (moe.Layer, error) {
	m := moe.Layer{Hidden: l.Hidden, Experts: l.Experts, Source: absent{}}
	if r := l.Router; r != nil && l.FFN != nil {
		m.FFN = l.FFN.blueprint()
		m.Router = moe.Router{
			TopK: r.TopK, Scoring: moe.Scoring(slices.Index(scorings, r.Scoring)), Normalize: r.Normalize, Scale: r.Scale,
			Groups: r.Groups, TopGroups: r.TopGroups, GroupBest: r.GroupBest,
		}
	}
	if l.Shared != nil {
		m.Shared = &moe.Shared{FFN: l.Shared.blueprint(), Source: absent{}}
	}
	err := m.Validate()
	m.Source = nil
	return m, err
}

func (f FFN) blueprint() moe.FFN {
	return moe.FFN{
		Width: f.Width, Gate: moe.F32, Up: moe.F32, Down: moe.F32, Plain: f.Plain, Biased: f.Biased,
		Activation: moe.Activation(slices.Index(activations, f.Activation)), Alpha: f.Alpha, Limit: f.Limit,
	}
}

// absent stands for a source while a blueprint is validated.
type absent struct{ moe.Source }
