package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/moe/lora"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func attempt(ctx context.Context, out io.Writer, args ...string) error {
	return run(ctx, append([]string{"-device", "cpu"}, args...), cli.Console{Out: out, Err: out})
}

func succeed(t *testing.T, args ...string) string {
	t.Helper()
	var out strings.Builder
	if err := attempt(t.Context(), &out, args...); err != nil {
		t.Fatalf("%q: %v", args, err)
	}
	return out.String()
}

func dataFile(t *testing.T, examples ...[]int) string {
	var text strings.Builder
	for _, ids := range examples {
		fmt.Fprintf(&text, "{\"ids\": %s}\n", must(json.Marshal(ids)))
	}
	path := filepath.Join(t.TempDir(), "data.jsonl")
	if err := os.WriteFile(path, []byte(text.String()), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// counting returns a file of runs of consecutive ids.
func counting(t *testing.T, starts ...int) string {
	var examples [][]int
	for _, n := range starts {
		examples = append(examples, []int{n, n + 1, n + 2, n + 3, n + 4, n + 5})
	}
	return dataFile(t, examples...)
}

func model(t *testing.T, family string) string {
	return reference.Path(t, "models", family, "model.gguf")
}

func TestAStepOfPlainDescentTakesOffPEFTsGradient(t *testing.T) {
	want, start, dir := reference.Open(t, reference.Path(t, "lora", "qwen3_moe", "expected.safetensors")), reference.Path(t, "lora", "qwen3_moe", "adapter"), t.TempDir()
	out := succeed(t, "-model", model(t, "qwen3_moe"), "-lora", start, "-data", dataFile(t, want.Ints("ids")), "-save", dir,
		"-optimizer", "sgd", "-rate", "1", "-warmup", "0", "-clip", "0", "-exact", "-steps", "1")
	if loss := fmt.Sprintf("loss %.4f", want.Floats("loss")[0]); !strings.Contains(out, loss) {
		t.Errorf("it printed %q, want %s", out, loss)
	}
	before, after := reference.Open(t, filepath.Join(start, "adapter_model.safetensors")), reference.Open(t, filepath.Join(dir, "adapter_model.safetensors"))
	for _, tensor := range before.Tensors {
		grad := before.Floats(tensor.Name)
		for i, v := range after.Floats(tensor.Name) {
			grad[i] -= v
		}
		if diff := reference.Error(grad, want.Floats("grad."+tensor.Name)); !(diff <= 1e-3) {
			t.Errorf("the gradient of %s is off by %.3g", tensor.Name, diff)
		}
	}
}

func TestTheHeldOutLossFalls(t *testing.T) {
	dir := t.TempDir()
	succeed(t, "-model", model(t, "granitemoe"), "-data", counting(t, 0, 2, 4, 6), "-eval", counting(t, 1, 3, 5), "-save", dir,
		"-targets", "all", "-rate", "0.01", "-epochs", "20", "-every", "10", "-expert-memory", "25%")
	c := must(readCurve(dir, 20))
	if len(c) != 21 || !(c[10].heldOut < c[0].heldOut && c[20].heldOut < c[10].heldOut) || !(c[20].loss < c[1].loss) || c[1].rate != 0.002 || c[20].epoch != 20 {
		t.Errorf("the curve is %v", c)
	}
}

type onWrite func(text string)

func (f onWrite) Write(text []byte) (int, error) {
	f(string(text))
	return len(text), nil
}

func TestAnInterruptedRunResumesToTheSameBits(t *testing.T) {
	broken, whole := t.TempDir(), t.TempDir()
	files := []string{"-model", model(t, "qwen3_next"), "-data", counting(t, 0, 10, 20, 30, 40)}
	flags := slices.Concat(files, []string{"-targets", "all", "-rank", "2", "-tokens", "12", "-rate", "0.01", "-seed", "5", "-steps", "7"})
	succeed(t, append(flags, "-save", whole)...)

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	if err := attempt(ctx, onWrite(func(text string) {
		if strings.HasPrefix(text, "step 2/") {
			cancel()
		}
	}), append(flags, "-save", broken)...); err != nil {
		t.Fatal(err)
	}
	if out := succeed(t, append(files, "-resume", broken, "-steps", "4", "-expert-memory", "0")...); !strings.Contains(out, "step 3/4") {
		t.Errorf("it printed %q", out)
	}
	succeed(t, append(flags, "-resume", broken, "-save", broken)...)

	got, want := reference.Open(t, filepath.Join(broken, "adapter_model.safetensors")), reference.Open(t, filepath.Join(whole, "adapter_model.safetensors"))
	if got.Metadata["sluice_crc32"] != want.Metadata["sluice_crc32"] || !bytes.Equal(got.Bytes(want.Tensors[1].Name), want.Bytes(want.Tensors[1].Name)) {
		t.Error("the adapters differ")
	}
	if !bytes.Equal(must(os.ReadFile(filepath.Join(broken, curveFile))), must(os.ReadFile(filepath.Join(whole, curveFile)))) {
		t.Error("the curves differ")
	}
}

func TestARunThatDivergesLeavesItsLastSave(t *testing.T) {
	dir := t.TempDir()
	flags := []string{"-model", model(t, "mixtral"), "-data", counting(t, 0), "-save", dir, "-clip", "0", "-optimizer", "sgd"}
	succeed(t, append(flags, "-steps", "1")...)
	want := must(os.ReadFile(filepath.Join(dir, "adapter_model.safetensors")))
	for _, end := range [][]string{{"-steps", "40"}, {"-steps", "2"}, {"-epochs", "4"}, {"-steps", "40", "-every", "1"}} {
		reference.Refused(t, attempt(t.Context(), io.Discard, slices.Concat(flags, end, []string{"-resume", dir, "-rate", "1e30"})...), "diverged", "-rate")
		if !bytes.Equal(must(os.ReadFile(filepath.Join(dir, "adapter_model.safetensors"))), want) {
			t.Fatalf("with %q the save was replaced", end)
		}
	}
}

func TestAResumedRunKeepsItsContextAndEvaluatesAgain(t *testing.T) {
	dir, text := t.TempDir(), filepath.Join(t.TempDir(), "notes.txt")
	if err := os.WriteFile(text, []byte("A text that is longer than its context."), 0o600); err != nil {
		t.Fatal(err)
	}
	flags := []string{"-model", "../internal/cli/gopher-moe.gguf", "-data", text, "-save", dir}
	succeed(t, append(flags, "-ctx", "4", "-steps", "0", "-eval", dataFile(t, []int{1, 2}))...)
	first := must(readCurve(dir, 0))[0].heldOut
	out := succeed(t, append(flags, "-resume", dir, "-eval", dataFile(t, []int{3, 4}))...)
	if strings.Count(out, "held-out loss") != 1 || must(readCurve(dir, 0))[0].heldOut == first {
		t.Errorf("it printed %q, and the held-out loss was %v before", out, first)
	}
}

func TestAnAdapterKeepsTheNamesOfTheClassThatItWasMadeOn(t *testing.T) {
	ckpt := must(checkpoint.Open(model(t, "qwen3_5_moe")))
	defer ckpt.Close()
	base, start, dir := must(llm.AdapterBase(ckpt)), t.TempDir(), t.TempDir()
	base.Root = "model." // as AutoModelForCausalLM has it
	if err := lora.Save(start, "PEFT", base, lora.New(must(base.Select("q_proj")), 1, 1, 0)); err != nil {
		t.Fatal(err)
	}
	for _, from := range [][]string{{"-lora", start}, {"-resume", dir}} {
		succeed(t, append(from, "-model", ckpt.Path(), "-data", counting(t, 0), "-save", dir, "-steps", "0")...)
		if bytes.Contains(must(os.ReadFile(filepath.Join(dir, "adapter_model.safetensors"))), []byte("language_model")) {
			t.Errorf("with %s the tensors were renamed", from[0])
		}
	}
}

func TestASecondRunInAFolderIsRefusedBeforeAnyStep(t *testing.T) {
	flags := []string{"-model", model(t, "olmoe"), "-data", counting(t, 0), "-save", t.TempDir(), "-steps", "1"}
	var second error
	if err := attempt(t.Context(), onWrite(func(text string) {
		if strings.HasPrefix(text, "step 1/") {
			second = attempt(t.Context(), io.Discard, flags...)
		}
	}), flags...); err != nil {
		t.Fatal(err)
	}
	reference.Refused(t, second, "another run is using")
}

func TestAFolderThatTakesNoFilesIsRefusedBeforeAnyStep(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it needs /proc, in which not even root can make a file")
	}
	var out strings.Builder
	reference.Refused(t, attempt(t.Context(), &out, "-model", model(t, "olmoe"), "-data", counting(t, 0), "-save", "/proc/self"), "-save", "cannot be written to")
	if strings.Contains(out.String(), "step") {
		t.Errorf("it printed %q", &out)
	}
}

func TestMistakesAreRefusedBeforeAnyStep(t *testing.T) {
	data, saved, fresh := counting(t, 0), t.TempDir(), filepath.Join(t.TempDir(), "new")
	succeed(t, "-model", model(t, "olmoe"), "-data", data, "-save", saved, "-steps", "1", "-rank", "2")
	for phrase, args := range map[string][]string{
		"holds a run already":   {"-save", saved},
		"another run":           {"-save", reference.Path(t, "lora", "olmoe-all", "adapter")},
		"-rank 2":               {"-resume", saved, "-rank", "4"},
		"other data":            {"-resume", saved, "-data", counting(t, 1)},
		"another model than":    {"-resume", saved, "-model", model(t, "mixtral")},
		"no run to resume":      {"-resume", t.TempDir()},
		"another model":         {"-lora", saved, "-model", model(t, "mixtral")},
		"has its own":           {"-lora", saved, "-rank", "2"},
		"self_attn.q_proj":      {"-targets", "query"},
		"cannot be trained yet": {"-model", model(t, "deepseek_v4")},
		"line 1: it has 6":      {"-ctx", "5"},
		"not both":              {"-steps", "1", "-epochs", "1"},
		"adamw or sgd":          {"-optimizer", "lion"},
		"-expert-memory":        {"-resident", "0.5"},
		"needs -save":           {"-save", ""},
		"absent.jsonl":          {"-eval", "absent.jsonl"},
	} {
		var out strings.Builder
		reference.Refused(t, attempt(t.Context(), &out, append([]string{"-model", model(t, "olmoe"), "-data", data, "-save", fresh}, args...)...), phrase)
		if _, err := os.Stat(fresh); err == nil || strings.Contains(out.String(), "step") {
			t.Errorf("%q made a folder, or printed %q", args, &out)
		}
	}
	reference.Refused(t, attempt(t.Context(), io.Discard, "-data", data), "-data needs -model")
	reference.Refused(t, attempt(t.Context(), io.Discard, "-resume", saved), "-model and -data again")
}

func TestWithoutAModelItDemonstratesTrainableExperts(t *testing.T) {
	if out := succeed(t, "-steps", "1", "-resident", "0.5", "-clip", "1", "-work", t.TempDir(), "-save", t.TempDir()); !strings.Contains(out, "held-out accuracy") {
		t.Errorf("it printed %q", out)
	}
}
