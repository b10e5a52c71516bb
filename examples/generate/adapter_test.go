package main

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testing/reference"
)

func TestAnAdapterGivesPEFTsLogits(t *testing.T) {
	want, path := reference.Open(t, reference.Path(t, "lora", "qwen3_moe", "expected.safetensors")), filepath.Join(t.TempDir(), "logits")
	succeed(t, "", "-model", reference.Path(t, "models", "qwen3_moe", "model.gguf"), "-lora", reference.Path(t, "lora", "qwen3_moe", "adapter"),
		"-ids", strings.Trim(fmt.Sprint(want.Ints("ids")), "[]"), "-n", "3", "-logits", path)
	got := make([]float32, len(want.Floats("logits")))
	must(binary.Decode(must(os.ReadFile(path)), binary.LittleEndian, got))
	if diff := reference.Error(got, want.Floats("logits")); !(diff <= 1e-3) {
		t.Errorf("the logits are off by %.3g", diff)
	}
}
