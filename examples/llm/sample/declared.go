package sample

import (
	"cmp"
	"encoding/json"
	"io/fs"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/textfile"
)

// Declared returns [Default] with the settings that a model declares in their place. path is a GGUF
// (of a split model, the shard that holds the metadata) or a Hugging Face folder. The values are not
// checked, since the caller may yet override them. ignored names the declared settings that would
// change a choice, but that this package lacks.
func Declared(path string) (c Config, ignored []string, err error) {
	read := readGGUF
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		read = readFolder
	}
	c = Default()
	ignored, err = read(path, &c)
	c.SetTopP(c.TopP)
	return c, ignored, err
}

// The settings that this package lacks, each with the value at which it does nothing.
var (
	lackedInFolder = map[string]float64{
		"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "num_beams": 1, "penalty_alpha": 0,
		"no_repeat_ngram_size": 0, "min_new_tokens": 0,
	}
	lackedInGGUF = map[string]float64{
		ggufPrefix + "xtc_probability": 0, ggufPrefix + "mirostat": 0, ggufPrefix + "typ_p": 1,
	}
	lackedLists = []string{"bad_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings", "suppress_tokens"}
)

const ggufPrefix = "general.sampling."

func readGGUF(path string, c *Config) ([]string, error) {
	header, err := gguf.ReadFile(path)
	if err != nil {
		return nil, err
	}
	d := declarations{number: func(key string, into *float64) error {
		if !header.Metadata.Has(key) {
			return nil
		}
		number, err := header.Metadata.Float(key)
		if err == nil { // a float32 becomes the decimal that was written, as a folder has it
			*into, err = strconv.ParseFloat(strconv.FormatFloat(number, 'g', -1, 32), 64)
		}
		return err
	}}
	d.float(ggufPrefix+"penalty_repeat", &c.RepeatPenalty)
	d.count(ggufPrefix+"penalty_last_n", &c.RepeatLastN)
	d.float(ggufPrefix+"penalty_present", &c.PresencePenalty)
	d.float(ggufPrefix+"penalty_freq", &c.FrequencyPenalty)
	d.float(ggufPrefix+"temp", &c.Temperature)
	d.count(ggufPrefix+"top_k", &c.TopK)
	d.float(ggufPrefix+"top_p", &c.TopP)
	d.float(ggufPrefix+"min_p", &c.MinP)
	ignored := d.inUse(lackedInGGUF)
	return ignored, errors.Wrap(d.err, path)
}

func readFolder(dir string, c *Config) ([]string, error) {
	path := filepath.Join(dir, "generation_config.json")
	var file map[string]json.RawMessage
	if err := textfile.ReadConfig(path, 4<<20, &file); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	d := declarations{number: func(key string, into *float64) error {
		if value, ok := file[key]; ok && json.Unmarshal(value, into) != nil { // null changes nothing
			return errors.Errorf("%s is %.40s, not a number", key, value)
		}
		return nil
	}}
	if d.float("repetition_penalty", &c.RepeatPenalty); c.RepeatPenalty != 1 {
		c.RepeatLastN = -1 // transformers has no window
	}
	d.float("presence_penalty", &c.PresencePenalty)
	d.float("frequency_penalty", &c.FrequencyPenalty)
	d.float("temperature", &c.Temperature)
	d.count("top_k", &c.TopK)
	d.float("top_p", &c.TopP)
	d.float("min_p", &c.MinP)
	if string(file["do_sample"]) == "false" {
		c.Temperature = 0
	}
	ignored := d.inUse(lackedInFolder)
	for _, key := range lackedLists {
		if !slices.Contains([]string{"", "null", "[]", "{}"}, string(file[key])) {
			ignored = append(ignored, key)
		}
	}
	return ignored, errors.Wrap(d.err, path)
}

// declarations reads a file's settings, and keeps the first error. One that is absent changes nothing.
type declarations struct {
	number func(key string, into *float64) error
	err    error
}

func (d *declarations) float(key string, into *float64) { d.err = cmp.Or(d.err, d.number(key, into)) }

func (d *declarations) count(key string, into *int) {
	number := float64(*into)
	if d.float(key, &number); number != math.Trunc(number) {
		d.err = cmp.Or(d.err, errors.Errorf("%s is %v, not a whole number", key, number))
	}
	*into = int(max(-1, min(number, All)))
}

// inUse returns the keys whose values are not the neutral ones.
func (d *declarations) inUse(neutral map[string]float64) (keys []string) {
	for _, key := range slices.Sorted(maps.Keys(neutral)) {
		if value := neutral[key]; d.number(key, &value) != nil || value != neutral[key] {
			keys = append(keys, key)
		}
	}
	return keys
}
