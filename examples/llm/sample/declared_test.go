package sample

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/testing/reference"
)

func write(t *testing.T, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func folderWith(t *testing.T, settings string) string {
	t.Helper()
	return filepath.Dir(write(t, "generation_config.json", []byte(settings)))
}

func ggufWith(t *testing.T, settings gguf.Metadata) string {
	t.Helper()
	header := gguf.Header{Metadata: gguf.Metadata{}}
	for key, value := range settings {
		header.Metadata["general.sampling."+key] = value
	}
	var file bytes.Buffer
	if err := gguf.Write(&file, &header, nil); err != nil {
		t.Fatal(err)
	}
	return write(t, "model.gguf", file.Bytes())
}

func TestBothFormatsDeclareTheSameSettings(t *testing.T) {
	greedy, narrow, likeliest := Default(), Default(), Default()
	likeliest.SetTopP(0)
	greedy.Temperature, narrow.TopK = 0, 5
	for want, paths := range map[*Config][]string{
		new(Default()): {
			t.TempDir(), ggufWith(t, nil), ggufWith(t, gguf.Metadata{"mirostat": gguf.Int(0), "mirostat_tau": gguf.Float(5)}),
			folderWith(t, `{"do_sample": true, "top_k": null, "typical_p": 1.0, "suppress_tokens": null, "repetition_penalty": 1}`),
		},
		&likeliest: {folderWith(t, `{"top_p": 0}`), ggufWith(t, gguf.Metadata{"top_p": gguf.Float(0)})},
		&greedy:    {folderWith(t, `{"do_sample": false, "temperature": 0.7}`), ggufWith(t, gguf.Metadata{"temp": gguf.Int(0)})},
		&narrow:    {folderWith(t, "\ufeff{\"top_k\": 5.0}\r\n"), ggufWith(t, gguf.Metadata{"top_k": gguf.Uint(5)})},
		{RepeatPenalty: 1.05, RepeatLastN: -1, PresencePenalty: 1.5, FrequencyPenalty: 0.2, Temperature: 0.6, TopK: -1, TopP: 0.8, MinP: 0.1}: {
			folderWith(t, `{"repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": 0.2, "temperature": 0.6, "top_k": -1, "top_p": 0.8, "min_p": 0.1}`),
			ggufWith(t, gguf.Metadata{
				"penalty_repeat": gguf.Float(1.05), "penalty_last_n": gguf.Int(-1), "temp": gguf.Float(0.6),
				"penalty_present": gguf.Float(1.5), "penalty_freq": gguf.Float(0.2),
				"top_k": gguf.Int(-1), "top_p": gguf.Float(0.8), "min_p": gguf.Float(0.1),
			}),
		},
	} {
		for i, path := range paths {
			if got, ignored, err := Declared(path); !reflect.DeepEqual(got, *want) || ignored != nil || err != nil {
				t.Errorf("file %d gave %+v, %q, %v; want %+v", i, got, ignored, err, want)
			}
		}
	}
}

func TestADeclaredSettingThatIsLackedIsNamed(t *testing.T) {
	for path, want := range map[string][]string{
		folderWith(t, `{"typical_p": 0.9, "num_beams": 1, "suppress_tokens": [3]}`): {"typical_p", "suppress_tokens"},
		ggufWith(t, gguf.Metadata{"mirostat": gguf.Int(2)}):                         {"general.sampling.mirostat"},
	} {
		if _, ignored, err := Declared(path); !slices.Equal(ignored, want) || err != nil {
			t.Errorf("got %q, %v; want %q", ignored, err, want)
		}
	}
}

func TestADeclaredSettingOfTheWrongTypeIsRefused(t *testing.T) {
	for path, want := range map[string]string{
		folderWith(t, `{"temperature": "0,7"}`):                `generation_config.json: temperature is "0,7", not a number`,
		folderWith(t, `{"top_k": 0.9}`):                        "top_k is 0.9, not a whole number",
		ggufWith(t, gguf.Metadata{"temp": gguf.String("hot")}): "general.sampling.temp",
	} {
		_, _, err := Declared(path)
		reference.Refused(t, err, want)
	}
}
