package llm_test

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/tokenizer"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/ops"
)

func TestPublishedGraniteChatsAsInTransformers(t *testing.T) {
	want := reference.Open(t, "testdata/granite.safetensors")
	home, _ := os.UserHomeDir()
	path := filepath.Join(cmp.Or(os.Getenv("HF_HOME"), filepath.Join(home, ".cache", "huggingface")),
		"hub", "models--ibm-granite--granite-3.1-1b-a400m-instruct", "snapshots", want.Metadata["revision"])
	if _, err := os.Stat(filepath.Join(path, "model.safetensors")); err != nil || testing.Short() {
		t.Skip("needs a long run, after: hf download ibm-granite/granite-3.1-1b-a400m-instruct --revision", want.Metadata["revision"])
	}

	tok := must(tokenizer.Open(path))
	messages := []chat.Message{{Role: chat.System, Content: want.Metadata["system"]}, {Role: chat.User, Content: want.Metadata["user"]}}
	ids := must(must(chat.Load(t.Context(), tok)).Prompt(t.Context(), chat.Request{Messages: messages})).IDs
	if !slices.Equal(ids, want.Ints("prompt")) {
		t.Fatalf("the prompt is %v, want %v", ids, want.Ints("prompt"))
	}

	rt, ckpt := start(t, path, ops.ExpertShare(0.25))
	m := must(llm.Load(rt, ckpt, llm.Options{}))
	var sampled []float32 // the reference keeps every 256th logit
	keep := llm.AllLogits(func(rows []float32) error {
		for row := range slices.Chunk(rows, m.Vocabulary()) {
			for part := range slices.Chunk(row, 256) {
				sampled = append(sampled, part[0])
			}
		}
		return nil
	})
	s, reply := sequence(t, m), want.Ints("reply")
	for i := range reply {
		logits := must(s.Append(t.Context(), ids, keep))
		if got := slices.Index(logits, slices.Max(logits)); got != reply[i] {
			t.Errorf("after %q comes %q, want %q", tok.Decode(reply[:i]), tok.Decode([]int{got}), tok.Decode(reply[i:i+1]))
		}
		ids = reply[i : i+1]
	}
	if !slices.Contains(tok.Ends(), ids[0]) {
		t.Errorf("the reply ends with %d, which is not among the end tokens %v", ids[0], tok.Ends())
	}
	mustMatch(t, sampled, want.Floats("logits"), want.Tensor("logits").Shape[1], "granitemoe", rt.Info().Kind == device.CPU)
}
