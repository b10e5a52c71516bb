package main

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testing/reference"
)

// asProgram, in the environment, makes the test binary run main.
const asProgram = "SLUICE_TEST_AS_GENERATE"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	m.Run()
}

func TestEveryFailureIsOneLineAndANonZeroExit(t *testing.T) {
	config := string(must(os.ReadFile(reference.Path(t, "models", "qwen3_moe", "hf", "config.json"))))
	alien := folder(t, "qwen3_moe", "config.json", strings.NewReplacer("qwen3_moe", "alien", "Qwen3Moe", "Alien").Replace(config))
	weights := string(must(os.ReadFile(reference.Path(t, "models", "qwen3_moe", "hf", "model.safetensors"))))
	integers := folder(t, "qwen3_moe", "model.safetensors", strings.NewReplacer(`"F32"`, `"I32"`, `"BF16"`, `"I16" `).Replace(weights))
	unigram := folder(t, "qwen3_moe", "tokenizer.json", `{"model": {"type": "Unigram"}}`)
	chatting := folder(t, "qwen3_moe", "chat_template.jinja", rewriting)
	raising := folder(t, "qwen3_moe", "chat_template.jinja", `{{ raise_exception('two\nlines') }}`)

	for want, args := range map[string][]string{
		"alien":                            {"-model", alien},
		"not supported":                    {"-model", integers},
		"missing.gguf":                     {"-model", filepath.Join(t.TempDir(), "missing.gguf")},
		"id 2048 is outside":               {"-ids", "1 2048"},
		"id -1 is outside":                 {"-ids", "-1"},
		"1025 tokens, but the model's":     {"-ids", strings.Repeat("1 ", 1025)},
		"3 tokens, but the context is 2":   {"-ids", "1 2 3", "-ctx", "2"},
		"the prompt is empty":              {"-prompt", ""},
		`"x" is not a token id`:            {"-ids", "1 x"},
		"-nonsense":                        {"-nonsense"},
		`unexpected argument "model.gguf"`: {"model.gguf"},
		"-expert-memory":                   {"-expert-memory", "lots"},
		"-expert-memory 25 is ambiguous":   {"-expert-memory", "25"},
		"-host-memory 512 is ambiguous":    {"-host-memory", "512", "-info"},
		"want a number such as 0.7":        {"-temp", "0,7"},
		"-1 for a new seed":                {"-seed", "-2"},
		"declares a bad sampling setting":  {"-model", folder(t, "qwen3_moe", "generation_config.json", `{"top_p": 95}`)},
		"temperature -1":                   {"-temp", "-1"},
		"-prompt-file: open":               {"-prompt-file", "missing.txt"},
		"-prompt-file cannot":              {"-prompt-file", "a", "-prompt", "b"},
		"-stop: want some text":            {"-stop", ""},
		"such as 15043=-2":                 {"-logit-bias", "7"},
		"token id 2048, which is outside":  {"-logit-bias", "2048=1"},
		"-threads is -1":                   {"-threads", "-1"},
		"HF_HUB_OFFLINE":                   {"-model", "nobody/nothing"},
		"-n is -2":                         {"-n", "-2"},
		`"tpu"`:                            {"-device", "tpu"},
		"-ids and -prompt":                 {"-ids", "1", "-prompt", "a"},
		"-system needs -chat":              {"-system", "a"},
		"no chat template":                 {"-chat"},
		"two lines":                        {"-chat", "-model", raising},
		"chat template: it runs away":      {"-chat", "-model", folder(t, "qwen3_moe", "chat_template.jinja", "{{ range(10000000000) }}")},
		"Unigram":                          {"-model", unigram, "-prompt", "a"},
		"-logits: open":                    {"-logits", filepath.Join(t.TempDir(), "no", "folder")},
		"the conversation has":             {"-chat", "-model", chatting, "-prompt", strings.Repeat("x ", 40), "-ctx", "20"},
		"refusing to overwrite":            {"-model", raising, "-trace", filepath.Join(raising, "model.safetensors")},
	} {
		var stdout, stderr bytes.Buffer
		cmd := exec.CommandContext(t.Context(), must(os.Executable()), append([]string{"-device", "cpu"}, args...)...)
		cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), asProgram+"=1", "HF_HUB_OFFLINE=1"), &stdout, &stderr
		_ = cmd.Run() // judged by its exit code
		if line := stderr.String(); cmd.ProcessState.ExitCode() != 1 || stdout.Len() > 0 || strings.Count(line, "\n") != 1 || !strings.Contains(line, want) {
			t.Errorf("%.40q: %v, printed %q and %q; want one line with %q", args, cmd.ProcessState, &stdout, line, want)
		}
	}
}

func TestHelpListsTheFlags(t *testing.T) {
	if stdout, _ := succeed(t, "", "-h"); !strings.Contains(stdout, "-expert-memory size") {
		t.Errorf("printed %q", stdout)
	}
}

func TestVersionNamesSluiceAndRunsNothing(t *testing.T) {
	if stdout, stderr := succeed(t, "", "-version", "-model", "missing"); !strings.HasPrefix(stdout, "Sluice ") || stderr != "" {
		t.Errorf("printed %q and %q", stdout, stderr)
	}
}

func TestTheContextIsAsAskedWithinTheModels(t *testing.T) {
	path := folder(t, "qwen3_moe", "config.json", regexp.MustCompile(`("max_position_embeddings": )\d+`).ReplaceAllString(
		string(must(os.ReadFile(reference.Path(t, "models", "qwen3_moe", "hf", "config.json")))), "${1}10000"))
	for asked, want := range map[string]string{"8k": "8192", "0": "10000", "1m": "10000"} {
		if stdout, _ := succeed(t, "", "-model", path, "-info", "-ctx", asked); !strings.Contains(stdout, "for "+want+" tokens") {
			t.Errorf("-ctx %s gave:\n%s", asked, stdout)
		}
	}
}

func TestInfoShowsThePlanOfAModelThatDoesNotFit(t *testing.T) {
	path := folder(t, "qwen3_moe", "config.json", regexp.MustCompile(`("max_position_embeddings": )\d+`).ReplaceAllString(
		string(must(os.ReadFile(reference.Path(t, "models", "qwen3_moe", "hf", "config.json")))), "${1}2000000000"))
	var stdout bytes.Buffer
	err := run(t.Context(), []string{"-device", "cpu", "-model", path, "-info", "-ctx", "0"}, console(strings.NewReader(""), &stdout, &stdout))
	if reference.Refused(t, err, "out of memory"); !strings.Contains(stdout.String(), "TiB for 2000000000 tokens") {
		t.Errorf("-info printed:\n%s", &stdout)
	}
	err = run(t.Context(), []string{"-device", "cpu", "-model", path, "-ctx", "0"}, console(strings.NewReader(""), &stdout, &stdout))
	reference.Refused(t, err, "out of memory; a smaller -ctx than 2000000000")
}
