package lora

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/textfile"
	"github.com/sluice/sluice/moe/checkpoint"
)

// The files of a folder.
const (
	configFile  = "adapter_config.json"
	tensorsFile = "adapter_model.safetensors"
)

const (
	maxConfigBytes = 4 << 20
	maxPatterns    = 4096
)

// A config is what Sluice reads of PEFT's.
type config struct {
	Type       string   `json:"peft_type"`
	Base       string   `json:"base_model_name_or_path"`
	Rank       int      `json:"r"`
	Alpha      float64  `json:"lora_alpha"`
	Dropout    float64  `json:"lora_dropout"`
	Stabilized bool     `json:"use_rslora"`
	Ranks      patterns `json:"rank_pattern"`
	Alphas     patterns `json:"alpha_pattern"`
	Parameters []string `json:"target_parameters"`

	everywhere []string // modules that have an adapter in every layer that has them
}

// understood are the keys that config has, and those that say nothing of what an adapter computes.
var understood = []string{
	"peft_type", "base_model_name_or_path", "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters",
	"target_modules", "exclude_modules", "layers_pattern", "layers_to_transform", // the tensors show what these came to
	"auto_mapping", "ensure_weight_tying", "eva_config", "fan_in_fan_out", "inference_mode", "loftq_config", "megatron_core",
	"peft_version", "qalora_group_size", "revision", "runtime_config",
}

// allowed has the values that other keys may have, beside those that mean off. PEFT's other ways to
// initialise an adapter change the model's own weights too.
var allowed = map[string][]string{
	"bias": {`"none"`}, "task_type": {`"CAUSAL_LM"`}, "init_lora_weights": {`true`, `"gaussian"`, `"eva"`, `"orthogonal"`},
}

func readConfig(path string) (*config, error) {
	var keys map[string]json.RawMessage
	c := &config{Rank: 8, Alpha: 8}
	if err := cmp.Or(textfile.ReadConfig(path, maxConfigBytes, &keys), textfile.ReadConfig(path, maxConfigBytes, c)); err != nil {
		return nil, err
	}
	if c.Type != "LORA" {
		return nil, fmt.Errorf("%s: peft_type %.64q is %w, only LORA", path, c.Type, checkpoint.ErrUnsupported)
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if value := compact(keys[key]); !isOff(keys[key]) && !slices.Contains(understood, key) && !slices.Contains(allowed[key], value) {
			return nil, fmt.Errorf("%s: %.64s = %.64s is %w", path, key, value, checkpoint.ErrUnsupported)
		}
	}
	if isOff(keys["exclude_modules"]) && (keys["layers_to_transform"] == nil || compact(keys["layers_to_transform"]) == "null") {
		_ = json.Unmarshal(keys["target_modules"], &c.everywhere) // a regular expression promises no such thing
	}
	return c, nil
}

func compact(value json.RawMessage) string {
	var b bytes.Buffer
	_ = json.Compact(&b, value) // it has been parsed
	return b.String()
}

func isOff(value json.RawMessage) bool {
	return slices.Contains([]string{"", "null", "false", "0", "0.0", `""`, "[]", "{}"}, compact(value))
}

// settings returns the rank and the scale for the module or parameter of that name.
func (c *config) settings(name string) (rank int, scale float64) {
	r := c.Ranks.find(name, float64(c.Rank))
	if scale = c.Alphas.find(name, c.Alpha); c.Stabilized {
		return int(r), scale / math.Sqrt(r)
	}
	return int(r), scale / r
}

// patterns give values to the names that end as they say. The first that matches counts.
type patterns []pattern

type pattern struct {
	*regexp.Regexp
	value float64
}

func (all *patterns) UnmarshalJSON(text []byte) error {
	var values map[string]float64
	if err := json.Unmarshal(text, &values); err != nil {
		return err
	}
	if len(values) > maxPatterns {
		return errors.Errorf("%d patterns are more than the limit of %d", len(values), maxPatterns)
	}
	d := json.NewDecoder(bytes.NewReader(text))
	for token, err := d.Token(); err == nil; token, err = d.Token() {
		if key, ok := token.(string); ok {
			expression, err := regexp.Compile(`^(.*\.)?(` + key + `)$`)
			if err != nil {
				return errors.Wrapf(err, "pattern %.64q", key)
			}
			*all = append(*all, pattern{expression, values[key]})
		}
	}
	return nil
}

func (all patterns) find(name string, otherwise float64) float64 {
	for _, p := range all {
		if p.MatchString(name) {
			return p.value
		}
	}
	return otherwise
}
