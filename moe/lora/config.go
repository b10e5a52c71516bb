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
	"github.com/sluice/sluice/moe"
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
	Type, Base     string
	Rank           int
	Alpha, Dropout float64
	Stabilized     bool
	Ranks, Alphas  patterns
	Parameters     []string

	everywhere []string // modules that have an adapter in every layer that has them
}

// idle are the keys that say nothing of what an adapter computes.
var idle = []string{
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
	if err := textfile.ReadConfig(path, maxConfigBytes, &keys); err != nil {
		return nil, err
	}
	c := &config{Rank: 8, Alpha: 8}
	if err := c.set("peft_type", keys["peft_type"]); err != nil || c.Type != "LORA" {
		return nil, fmt.Errorf("%s: peft_type %.64s is %w, only \"LORA\"", path, cmp.Or(compact(keys["peft_type"]), "null"), checkpoint.ErrUnsupported)
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if err := c.set(key, keys[key]); err != nil {
			return nil, fmt.Errorf("%s: %.64s = %.64s %w", path, key, compact(keys[key]), err)
		}
	}
	if isOff(keys["exclude_modules"]) && (keys["layers_to_transform"] == nil || compact(keys["layers_to_transform"]) == "null") {
		_ = json.Unmarshal(keys["target_modules"], &c.everywhere) // a regular expression promises no such thing
	}
	return c, nil
}

// set takes in one key. Its error completes a sentence that starts with the key and the value.
func (c *config) set(key string, value json.RawMessage) (err error) {
	switch key {
	case "peft_type":
		err = decode(value, &c.Type, "a string")
	case "base_model_name_or_path":
		err = decode(value, &c.Base, "a string")
	case "use_rslora":
		err = decode(value, &c.Stabilized, "true or false")
	case "target_parameters":
		err = decode(value, &c.Parameters, "a list of names")
	case "r":
		var r float64
		r, err = readRank(value)
		c.Rank = int(r)
	case "lora_alpha":
		c.Alpha, err = readNumber(value)
	case "lora_dropout":
		if !isOff(value) {
			c.Dropout, err = readNumber(value)
		}
	case "rank_pattern":
		c.Ranks, err = readPatterns(value, readRank)
	case "alpha_pattern":
		c.Alphas, err = readPatterns(value, readNumber)
	default:
		if !isOff(value) && !slices.Contains(idle, key) && !slices.Contains(allowed[key], compact(value)) {
			err = fmt.Errorf("is %w", checkpoint.ErrUnsupported)
		}
	}
	return err
}

func decode[T any](value json.RawMessage, to *T, kind string) error {
	if json.Unmarshal(value, to) != nil {
		return errors.New("is not " + kind)
	}
	return nil
}

// readNumber takes one in quotes too.
func readNumber(value json.RawMessage) (float64, error) {
	var n json.Number
	_ = json.Unmarshal(value, &n) // which otherwise stays empty
	x, err := n.Float64()
	if err != nil {
		return 0, errors.New("is not a number")
	}
	return x, nil
}

func readRank(value json.RawMessage) (float64, error) {
	r, err := readNumber(value)
	if err != nil || r != math.Trunc(r) || r < 1 || r > moe.MaxRank {
		return 0, errors.Errorf("is not a whole number from 1 to %d", moe.MaxRank)
	}
	return r, nil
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

func readPatterns(text json.RawMessage, read func(json.RawMessage) (float64, error)) (all patterns, err error) {
	if isOff(text) {
		return nil, nil
	}
	d := json.NewDecoder(bytes.NewReader(text)) // a map would lose the order
	if open, _ := d.Token(); open != json.Delim('{') {
		return nil, errors.New("is not an object of names and numbers")
	}
	for d.More() {
		var value json.RawMessage
		key, _ := d.Token() // the text has been parsed
		_ = d.Decode(&value)
		var p pattern
		if p.Regexp, err = regexp.Compile(fmt.Sprintf(`^(.*\.)?(%s)$`, key)); err != nil {
			return nil, fmt.Errorf("has the bad pattern %.64q: %w", key, err)
		}
		if p.value, err = read(value); err != nil {
			return nil, fmt.Errorf("gives %.64q a value that %w", key, err)
		}
		if all = append(all, p); len(all) > maxPatterns {
			return nil, errors.Errorf("has more patterns than the limit of %d", maxPatterns)
		}
	}
	return all, nil
}

func (all patterns) find(name string, otherwise float64) float64 {
	for _, p := range all {
		if p.MatchString(name) {
			return p.value
		}
	}
	return otherwise
}
