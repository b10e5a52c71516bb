package lora

import (
	"cmp"
	"encoding/json"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/sys/disk"
	"github.com/sluice/sluice/moe"
)

// Save writes adapters to the folder dir as PEFT would, in float32 and with checksums. They must not change
// meanwhile.
//
// The run is any text that tells their training from others. The folder may hold adapters of the same run,
// which stay whole until the new ones are on the disk. Save refuses to replace any others.
func Save(dir, run string, base Base, adapters Adapters) error {
	if err := cmp.Or(base.Check(adapters), CheckFolder(dir, run)); err != nil {
		return err
	}
	f := newSavedFile(base, adapters)
	sums := make([]string, len(f.header.Tensors))
	for i, t := range f.header.Tensors {
		values, err := f.values(t.Name)
		if err = cmp.Or(err, checkFinite(t.Name, values)); err != nil {
			return errors.Wrap(err, "nothing is saved")
		}
		sums[i] = checksum(asBytes(values))
	}
	f.header.Metadata = map[string]string{"format": "pt", runKey: run, familyKey: base.Family, checksumsKey: strings.Join(sums, " ")}

	err := os.MkdirAll(dir, 0o777)
	if err == nil {
		err = disk.Replace(filepath.Join(dir, configFile), newSavedConfig(base, adapters).write)
	}
	if err == nil {
		err = disk.Replace(filepath.Join(dir, tensorsFile), f.write)
	}
	return errors.Wrapf(err, "saving the adapter to %s", dir)
}

// CheckFolder returns the error, if any, with which [Save] would refuse a folder.
func CheckFolder(dir, run string) error {
	for _, name := range []string{"adapter_model.bin", "config.json"} { // transformers would take a model's folder for the adapter's
		if _, err := os.Stat(filepath.Join(dir, name)); err == nil {
			return errors.Errorf("%s holds another model or adapter, with its %s: save elsewhere", dir, name)
		}
	}
	last, err := openTensors(filepath.Join(dir, tensorsFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer last.Close()
	if run == "" || last.Metadata[runKey] != run {
		return errors.Errorf("%s holds the adapter of another run: resume that, remove it, or save elsewhere", dir)
	}
	return nil
}

type savedFile struct {
	header safetensors.Header
	owners map[string]moe.Adapter // by tensor
}

func newSavedFile(base Base, adapters Adapters) *savedFile {
	f := &savedFile{owners: map[string]moe.Adapter{}}
	for _, t := range base.Targets {
		a, ok := adapters[t.Name]
		if !ok {
			continue
		}
		for factor, shape := range map[string][]int{"A": {a.Experts * a.Rank, a.Inputs}, "B": {a.Outputs, a.Experts * a.Rank}} {
			name := peftRoot + base.Root + t.tensorStem(adapters) + ".lora_" + factor + ".weight"
			f.header.Tensors, f.owners[name] = append(f.header.Tensors, safetensors.Tensor{Name: name, DType: safetensors.F32, Shape: shape}), a
		}
	}
	slices.SortFunc(f.header.Tensors, func(a, b safetensors.Tensor) int { return cmp.Compare(a.Name, b.Name) })
	return f
}

func (f *savedFile) values(tensor string) ([]float32, error) {
	a, part := f.owners[tensor], moe.AdapterA
	if strings.HasSuffix(tensor, ".lora_B.weight") {
		part = moe.AdapterB
	}
	each := a.Values(part)
	values := make([]float32, a.Experts*each)
	for expert := range a.Experts {
		if err := a.Source.ReadExpert(expert, part, 0, asBytes(values[expert*each:][:each])); err != nil {
			return nil, errors.Wrapf(err, "reading %s", tensor)
		}
	}
	if part == moe.AdapterB {
		values = transpose(values, each)
	}
	return values, nil
}

func (f *savedFile) write(w io.Writer) error {
	return safetensors.Write(w, &f.header, func(t safetensors.Tensor, w io.Writer) error {
		values, err := f.values(t.Name)
		if err == nil {
			_, err = w.Write(asBytes(values))
		}
		return err
	})
}

// A savedConfig has only keys that PEFT has long known, so that older releases load it too. Any use_rslora
// has gone into the alphas.
type savedConfig struct {
	Type       string             `json:"peft_type"`
	Task       string             `json:"task_type"`
	Base       string             `json:"base_model_name_or_path"`
	Inference  bool               `json:"inference_mode"`
	Rank       int                `json:"r"`
	Alpha      float64            `json:"lora_alpha"`
	Dropout    float64            `json:"lora_dropout"`
	Bias       string             `json:"bias"`
	Ranks      map[string]int     `json:"rank_pattern"`
	Alphas     map[string]float64 `json:"alpha_pattern"`
	Modules    []string           `json:"target_modules"`
	Parameters []string           `json:"target_parameters,omitempty"`
	Excluded   string             `json:"exclude_modules,omitempty"`
}

func newSavedConfig(base Base, adapters Adapters) *savedConfig {
	c := &savedConfig{
		Type: "LORA", Task: "CAUSAL_LM", Base: base.Name, Inference: true, Bias: "none",
		Ranks: map[string]int{}, Alphas: map[string]float64{}, Modules: []string{},
	}
	if base.Family == "gemma4" && base.Root != "model." {
		c.Excluded = `.*_tower\..*` // whose modules have the same names
	}
	patchy := map[string]bool{} // the modules that some layer has without an adapter
	for _, t := range base.Targets {
		if _, ok := adapters[t.Name]; !ok {
			patchy[t.module()] = true
		}
	}
	for _, t := range base.Targets {
		if a, ok := adapters[t.Name]; ok {
			c.add(t, a, patchy[t.module()])
		}
	}
	return c
}

func (c *savedConfig) add(t Target, a moe.Adapter, byLayer bool) {
	alpha, _ := strconv.ParseFloat(strconv.FormatFloat(a.Scale*float64(a.Rank), 'g', 14, 64), 64) // 32, not 31.999999999999996
	if c.Rank == 0 {
		c.Rank, c.Alpha = a.Rank, alpha
	}
	name := t.configName()
	if a.Rank != c.Rank {
		c.Ranks[regexp.QuoteMeta(name)] = a.Rank
	}
	if alpha != c.Alpha {
		c.Alphas[regexp.QuoteMeta(name)] = alpha
	}
	list := &c.Modules
	if t.Kind == Routed || t.Kind == Router {
		list = &c.Parameters
	}
	if !byLayer {
		name = Target{Name: name}.module()
	}
	if !slices.Contains(*list, name) {
		*list = append(*list, name)
	}
}

func (c *savedConfig) write(w io.Writer) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(c)
}
