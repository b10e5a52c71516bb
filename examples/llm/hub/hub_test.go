package hub

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe/checkpoint"
)

func refused(t *testing.T, err, sentinel error, phrases ...string) {
	t.Helper()
	if reference.Refused(t, err, phrases...); !errors.Is(err, sentinel) {
		t.Errorf("%v does not match %v", err, sentinel)
	}
}

func TestAPathIsNeverLookedUp(t *testing.T) {
	s := newServer(t, nil)
	t.Chdir(t.TempDir())
	if err := os.MkdirAll("models/here", 0o700); err != nil {
		t.Fatal(err)
	}
	if path, err := s.resolve(t, "models/here"); path != "models/here" || err != nil {
		t.Errorf("got %q, %v", path, err)
	}
	for _, path := range []string{"", "qwen", "models/qwen", "models/here:Q4_0", "other/qwen.GGUF", "./x/y", "../y", "/x/y", "x/y/z", "x/y/", "~/y", "x/../y", "x/a--b"} {
		_, err := s.resolve(t, path)
		refused(t, err, fs.ErrNotExist, path)
	}
	if asked := s.asked(""); len(asked) > 0 {
		t.Errorf("asked for %q", asked)
	}
}

func TestOnlyTheFilesThatAreReadAreDownloaded(t *testing.T) {
	for _, api := range []string{"", "names", "tree"} {
		files := safetensorsFiles(t)
		delete(files, weightsName)
		maps.Copy(files, map[string]string{indexName: `{"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}}`,
			"1.safetensors": weights, "2.safetensors": weights + "2", "chat_template.jinja": ""})
		want, size := slices.Collect(maps.Keys(files)), int64(len(strings.Join(slices.Collect(maps.Values(files)), "")))
		maps.Copy(files, map[string]string{"README.md": "a", "consolidated.safetensors": "b", "original/model.safetensors": "c", "model-Q8_0.gguf": "d"})
		s := newServer(t, files)
		s.api = api
		var last [2]int64
		path := must(resolve(t.Context(), repo, Options{
			Log: &s.log,
			Progress: func(done, total int64) {
				if s.log.Len() == 0 || done < last[0] {
					t.Errorf("%d bytes came after %d, with %q announced", done, last[0], &s.log)
				}
				last = [2]int64{done, total}
			},
		}, s.patience()))
		if !strings.Contains(s.log.String(), lack{bytes: size}.String()) || last != [2]int64{size, size} {
			t.Errorf("announced %q and ended at %d, want %d", &s.log, last, size)
		}
		s.log.Reset()
		s.asked("")
		dir := filepath.Join(os.Getenv("HF_HOME"), "hub", "models--owner--model")
		if again := s.check(t, repo, want...); again != path || path != filepath.Join(dir, "snapshots", s.commit) || len(s.asked("")) > 0 || s.log.Len() > 0 {
			t.Errorf("got %s, then %s, and not in silence", path, again)
		}
		if string(must(os.ReadFile(filepath.Join(dir, "refs", "main")))) != s.commit || sizeOf(filepath.Join(dir, "blobs", s.hash("1.safetensors"))) != int64(len(weights)) {
			t.Error("the cache has another layout than huggingface_hub's")
		}
	}
}

func TestAQuantisationComesWithAllItsShards(t *testing.T) {
	files := map[string]string{}
	for _, name := range []string{"m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-IQ1_S.gguf", "m.f16.gguf", "mmproj-F16.gguf", "imatrix_m.gguf",
		"BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf", "m-Q8_0-00002-of-00002.gguf"} {
		files[name] = name
	}
	for quant, want := range map[string][]string{
		"q4_k": {"m-Q4_K.gguf"}, "Q4_K_M": {"m-Q4_K_M.gguf"}, "UD-Q4_K_M": {"m-UD-Q4_K_M.gguf"}, "IQ1_S": {"m-UD-IQ1_S.gguf"}, "F16": {"m.f16.gguf"},
		"BF16": {"BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"}, "b-Q2_K.gguf": {"b-Q2_K.gguf"},
	} {
		s := newServer(t, files)
		if path := s.check(t, repo+":"+quant, want...); !strings.HasSuffix(filepath.ToSlash(path), want[0]) || !strings.Contains(s.log.String(), "downloading "+repo) {
			t.Errorf("%s gave %s, and said %q", quant, path, &s.log)
		}
	}
	s := newServer(t, files)
	const all = "BF16, Q4_K, Q4_K_M, Q8_0, UD-IQ1_S, UD-Q4_K_M, a-Q2_K.gguf, b-Q2_K.gguf, f16"
	s.check(t, repo+":Q4_K", "m-Q4_K.gguf")
	_, err := s.resolve(t, repo)
	refused(t, err, ErrAmbiguous, all)
	_, err = s.resolve(t, repo+":Q2_K")
	refused(t, err, ErrAmbiguous, ": a-Q2_K.gguf, b-Q2_K.gguf")
	_, err = s.resolve(t, repo+":Q5_0")
	refused(t, err, ErrNotFound, all)
	_, err = s.resolve(t, repo+":Q8_0")
	reference.Refused(t, err, "m-Q8_0-00001-of-00002.gguf", "missing")
}

func TestWhatCannotBeHadIsAClearError(t *testing.T) {
	s := newServer(t, safetensorsFiles(t))
	_, err := s.resolve(t, "owner/other")
	refused(t, err, ErrNotFound, "owner/other", "as a path", "404")
	_, err = s.resolve(t, repo+":Q4_0")
	refused(t, err, ErrNotFound, "no GGUF")
	s.on("/"+repo, 1, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Error-Code", "GatedRepo")
		w.WriteHeader(http.StatusUnauthorized)
	})
	_, err = s.resolve(t, repo)
	refused(t, err, ErrGated, s.hub.URL+"/"+repo, "HF_TOKEN")
	s.on("/api", 1, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"sha": %q, "siblings": [{"rfilename": "m.gguf", "size": %d, "blobId": %[1]q}]}`, s.commit, int64(1)<<62)
	})
	_, err = s.resolve(t, repo)
	reference.Refused(t, err, "needs", "free")
	t.Setenv("HF_HUB_OFFLINE", "1")
	_, err = s.resolve(t, repo)
	refused(t, err, ErrNotFound, "HF_HUB_OFFLINE")
	if left := must(os.ReadDir(os.Getenv("HF_HOME"))); len(left) > 0 {
		t.Errorf("%v is left in the cache", left)
	}
}

func TestAModelThatCannotRunIsRefusedBeforeItsWeights(t *testing.T) {
	files := safetensorsFiles(t)
	config := files[configName]
	for want, edited := range map[string]string{
		`"bert"`: strings.Replace(config, `"granitemoe"`, `"bert"`, 1),
		`"awq"`:  strings.Replace(config, "{", `{"quantization_config": {"quant_method": "awq"},`, 1),
	} {
		files[configName] = edited
		s := newServer(t, files)
		_, err := s.resolve(t, repo)
		if refused(t, err, checkpoint.ErrUnsupported, want); len(s.asked("GET /cdn")) > 0 || strings.Contains(err.Error(), os.TempDir()) {
			t.Errorf("weights were asked for, or %q names a temporary file", err)
		}
	}
	gguf := string(must(os.ReadFile(reference.Path(t, "models", "olmoe", "model.gguf"))))
	s := newServer(t, map[string]string{"m.gguf": strings.ReplaceAll(gguf, "olmoe", "mamba") + string(make([]byte, headerBytes))})
	_, err := s.resolve(t, repo)
	refused(t, err, checkpoint.ErrUnsupported, `"mamba"`)
	if asked := s.asked("GET /cdn"); !slices.Equal(asked, []string{fmt.Sprint("GET /cdn/m.gguf bytes=0-", headerBytes-1)}) {
		t.Errorf("asked for %q", asked)
	}
}

func TestEveryFamilyPassesTheCheckBeforeADownload(t *testing.T) {
	paths := slices.Concat(must(filepath.Glob(reference.Path(t, "models")+"/*/hf/"+configName)), must(filepath.Glob(reference.Path(t, "models")+"/*/*.gguf")))
	if len(paths) < len(reference.Families) {
		t.Fatalf("there are only %q", paths)
	}
	for _, path := range paths {
		check := checkHeader
		if filepath.Base(path) == configName {
			check = checkConfig
		}
		if err := check(file{Name: filepath.Base(path), Size: sizeOf(path)}, func(file, int64) ([]byte, error) { return os.ReadFile(path) }); err != nil {
			t.Errorf("%s: %v", path, err)
		}
	}
}

func sendHalf(w http.ResponseWriter) {
	w.Header().Set("Content-Length", fmt.Sprint(len(weights)))
	fmt.Fprint(w, weights[:len(weights)/2])
	w.(http.Flusher).Flush()
}

func TestADownloadGoesOnFromWhereItStopped(t *testing.T) {
	resumed := fmt.Sprintf("GET /cdn/%s bytes=%d-", weightsName, len(weights)/2)
	t.Run("broken", func(t *testing.T) {
		s := newServer(t, safetensorsFiles(t))
		s.on("/cdn", 1, func(w http.ResponseWriter, _ *http.Request) { sendHalf(w) })
		s.check(t, repo, configName, "tokenizer.json", weightsName)
		if asked := s.asked("GET /cdn"); len(asked) != 2 || asked[1] != resumed {
			t.Errorf("asked for %q", asked)
		}
	})
	t.Run("silent", func(t *testing.T) {
		s := newServer(t, safetensorsFiles(t))
		s.on("/cdn", 1, func(w http.ResponseWriter, r *http.Request) { sendHalf(w); <-r.Context().Done() })
		must(resolve(t.Context(), repo, Options{Log: &s.log}, patience{200 * time.Millisecond, time.Microsecond, 20}))
		if s.check(t, repo, configName, "tokenizer.json", weightsName); !strings.Contains(s.log.String(), "no answer") {
			t.Errorf("said %q", &s.log)
		}
	})
	t.Run("cancelled", func(t *testing.T) {
		s := newServer(t, safetensorsFiles(t))
		s.on("/cdn", 1, func(w http.ResponseWriter, r *http.Request) { sendHalf(w); <-r.Context().Done() })
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		_, err := resolve(ctx, repo, Options{Log: io.Discard, Progress: func(done, total int64) {
			if total-done == int64(len(weights)/2) {
				cancel()
			}
		}}, s.patience())
		refused(t, err, context.Canceled)
		s.asked("")
		s.check(t, repo, configName, "tokenizer.json", weightsName)
		if asked := s.asked("GET /cdn"); !slices.Equal(asked, []string{resumed}) || !strings.Contains(s.log.String(), "16 KiB more of 32 KiB") {
			t.Errorf("asked for %q, and said %q", asked, &s.log)
		}
	})
}

func TestBadAnswersAreTriedAgainAndNeverKept(t *testing.T) {
	for want, serve := range map[string]http.HandlerFunc{
		"503":            func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) },
		"should be":      func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, strings.ToUpper(weights)) },
		"unexpected EOF": func(w http.ResponseWriter, _ *http.Request) { sendHalf(w) }, // and it ignores ranges
	} {
		s := newServer(t, safetensorsFiles(t))
		s.on("/cdn", 1000, serve)
		_, err := s.resolve(t, repo)
		if reference.Refused(t, err, weightsName, want); sizeOf(must(openCache(repo)).blob(file{Hash: s.hash(weightsName)})) >= 0 {
			t.Errorf("a blob was kept after %v", err)
		}
		s.on("/cdn", 1, serve)
		s.check(t, repo, configName, "tokenizer.json", weightsName)
	}
}

func TestTheTokenGoesToTheHubAlone(t *testing.T) {
	for _, want := range []string{"from-file", "from-variable"} {
		s := newServer(t, safetensorsFiles(t))
		if err := os.WriteFile(filepath.Join(os.Getenv("HF_HOME"), "token"), []byte("from-file\r\n"), 0o600); err != nil {
			t.Fatal(err)
		}
		if want == "from-variable" {
			t.Setenv("HF_TOKEN", want)
		}
		s.intercept = func(_ http.ResponseWriter, r *http.Request) bool {
			if got, isHub := r.Header.Get("Authorization"), "http://"+r.Host == s.hub.URL; isHub && got != "Bearer "+want || !isHub && got != "" {
				t.Errorf("%s got %q", r.URL, got)
			}
			return false
		}
		s.check(t, repo, configName, "tokenizer.json", weightsName)
	}
}

func TestNamesFromTheServerStayInTheCache(t *testing.T) {
	for _, name := range []string{"../../../m.gguf", "/m.gguf", `..\m.gguf`, "a/../../m.gguf"} {
		_, err := newServer(t, map[string]string{name: "a"}).resolve(t, repo)
		reference.Refused(t, err, "outside the cache")
	}
	s := newServer(t, safetensorsFiles(t))
	s.commit = "../.."
	_, err := s.resolve(t, repo)
	reference.Refused(t, err, "no commit")
}

func TestDownloadsAtOnceFetchEachFileOnce(t *testing.T) {
	s := newServer(t, safetensorsFiles(t))
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			if _, err := resolve(t.Context(), repo, Options{Log: io.Discard}, s.patience()); err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	if asked := s.asked("GET /cdn"); len(asked) != 1 {
		t.Errorf("asked for %q", asked)
	}
	s.check(t, repo, configName, "tokenizer.json", weightsName)
}

func TestACacheThatAnotherProgramFilledIsUsed(t *testing.T) {
	s := newServer(t, safetensorsFiles(t))
	path, c := s.check(t, repo, configName, "tokenizer.json", weightsName), must(openCache(repo))
	forget := func() {
		if err := os.RemoveAll(filepath.Dir(c.listing(s.commit))); err != nil {
			t.Fatal(err)
		}
	}
	forget()
	s.files["chat_template.jinja"] = "a" // which that program did not take
	s.asked("")
	if s.check(t, repo, configName, "tokenizer.json", weightsName, "chat_template.jinja"); len(s.asked("GET /cdn")) > 0 {
		t.Error("the weights were downloaded again")
	}
	forget()
	s.commit, s.files[weightsName] = strings.Repeat("b", 40), "newer"
	for _, change := range []func(){func() {}, s.hub.Close, func() { t.Setenv("HF_HUB_OFFLINE", "true") }} {
		change()
		if got, err := s.resolve(t, repo); got != path || err != nil {
			t.Errorf("got %q, %v", got, err)
		}
	}
}
