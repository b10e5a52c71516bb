package stress

import (
	"maps"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// refusedOrRuns requires that the model at path is refused before its first run, or else gets
// through a prompt and a token, and that neither takes much memory. It reports whether it ran.
func refusedOrRuns(t *testing.T, what, path string, dev device.Device) (ran bool) {
	t.Helper()
	s := &Scenario{Path: path, Options: []ops.Option{ops.Device(dev)}}
	defer func() { check(t, s.Close()) }()
	allocated := reference.Allocated(func() {
		var err error
		if s.ckpt, err = checkpoint.Open(path); err != nil {
			return
		}
		s.rt = must(ops.NewRuntime(s.Options...))
		if s.model, err = llm.Load(s.rt, s.ckpt, llm.Options{}); err != nil {
			return
		}
		s.sequence, err = s.model.NewSequence()
		for _, ids := range [][]int{{1, 2, 3}, {4}} {
			if err == nil && s.model.Context() >= 4 {
				_, err = s.sequence.Append(t.Context(), ids)
			}
		}
		if ran = err == nil; !ran {
			t.Errorf("%s loads, and then: %v", what, err)
		}
	})
	if allocated > 20<<20 {
		t.Errorf("%s takes %d bytes", what, allocated)
	}
	return ran
}

// runsAtThree matches the settings at which any reference must run with a value of 3.
var runsAtThree = regexp.MustCompile(`rms_norm_eps|rms_epsilon|rope_theta|freq_base|num_experts_per_tok|expert_used_count`)

// Package checkpoint tries such values on Open. Those that it lets through must suit the kernels too.
func TestNoValueOfAnySettingLoadsAndThenFails(t *testing.T) {
	number, families := regexp.MustCompile(`"\w+": ([0-9][0-9.e+-]*)`), reference.Families
	if !*all {
		families = []string{"gpt_oss"}
	}
	for _, family := range families {
		dev, dir := devicetest.Watch(t, devicetest.Discrete(host.New())), t.TempDir()
		mustRun := 0
		try := func(key string, three bool, what, path string) {
			if ran := refusedOrRuns(t, what, path, dev); three && runsAtThree.MatchString(key) {
				if mustRun++; !ran {
					t.Errorf("%s is refused", what)
				}
			}
		}
		check(t, os.CopyFS(dir, os.DirFS(reference.Path(t, "models", family, "hf"))))
		config := filepath.Join(dir, "config.json")
		text := must(os.ReadFile(config))
		for _, at := range number.FindAllSubmatchIndex(text, -1) {
			for _, value := range []string{"0", "1", "3", "0.5", "16777216", "2147483647", "1e300"} {
				check(t, os.WriteFile(config, slices.Concat(text[:at[2]], []byte(value), text[at[3]:]), 0o644))
				key := string(text[at[0]:at[2]])
				try(key, value == "3", family+" with "+key+value, dir)
			}
		}

		m := variant.GGUF(t, family)
		for key, sound := range maps.Clone(m.Metadata) {
			if strings.HasPrefix(key, "tokenizer.") || strings.HasPrefix(key, "general.") {
				continue
			}
			for _, m.Metadata[key] = range []gguf.Value{gguf.Uint(0), gguf.Uint(3), gguf.Uint(1 << 24), gguf.Uint(math.MaxInt32), gguf.Float(float32(math.NaN()))} {
				path := m.Save()
				n, _ := m.Metadata.Int(key)
				try(key, n == 3, "a GGUF with an odd "+key, path)
				check(t, os.Remove(path))
			}
			m.Metadata[key] = sound
		}
		if mustRun == 0 {
			t.Errorf("no setting of %s had to run", family)
		}
	}
}
