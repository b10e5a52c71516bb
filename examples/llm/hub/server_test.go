package hub

import (
	"bytes"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testing/reference"
)

const repo = "owner/model"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A server is a hub with one model, whose weights a second host serves.
type server struct {
	files    map[string]string
	commit   string
	api      string // "names" for a description without hashes, "tree" for none at all
	hub, cdn *httptest.Server
	log      strings.Builder
	stall    time.Duration

	mu        sync.Mutex
	requests  []string
	intercept func(w http.ResponseWriter, r *http.Request) bool
}

func newServer(t *testing.T, files map[string]string) *server {
	s := &server{files: files, commit: strings.Repeat("a", 40), stall: time.Minute}
	s.hub, s.cdn = httptest.NewServer(s.handler(s.serveHub)), httptest.NewServer(s.handler(s.serveFile))
	t.Cleanup(s.hub.Close)
	t.Cleanup(s.cdn.Close)
	for _, name := range []string{"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE"} {
		t.Setenv(name, "")
	}
	t.Setenv("HF_ENDPOINT", s.hub.URL+"/")
	t.Setenv("HF_HOME", t.TempDir())
	return s
}

func (s *server) handler(serve http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		s.requests = append(s.requests, strings.TrimSpace(r.Method+" "+r.URL.Path+" "+r.Header.Get("Range")))
		intercept := s.intercept
		s.mu.Unlock()
		if intercept == nil || !intercept(w, r) {
			serve(w, r)
		}
	}
}

// on intercepts the next n requests whose path has a prefix.
func (s *server) on(prefix string, n int, serve http.HandlerFunc) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.intercept = func(w http.ResponseWriter, r *http.Request) bool {
		s.mu.Lock()
		hit := n > 0 && strings.HasPrefix(r.URL.Path, prefix)
		if hit {
			n--
		}
		if s.mu.Unlock(); hit {
			serve(w, r)
		}
		return hit
	}
}

// asked returns the requests since the last call that start with prefix.
func (s *server) asked(prefix string) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer func() { s.requests = nil }()
	return slices.DeleteFunc(s.requests, func(r string) bool { return !strings.HasPrefix(r, prefix) })
}

func isLarge(name string) bool {
	return filepath.Ext(name) == ".gguf" || filepath.Ext(name) == ".safetensors"
}

func (s *server) hash(name string) string {
	if isLarge(name) {
		return fmt.Sprintf("%x", sha256.Sum256([]byte(s.files[name])))
	}
	return fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(s.files[name]), s.files[name])))
}

func (s *server) entries() (all []map[string]any) {
	for _, name := range slices.Sorted(maps.Keys(s.files)) {
		keys := map[string][3]string{"": {"rfilename", "blobId", "sha256"}, "names": {"rfilename"}, "tree": {"path", "oid", "oid"}}[s.api]
		e := map[string]any{keys[0]: name}
		if all = append(all, e); s.api == "names" {
			continue
		}
		if e["size"], e[keys[1]] = len(s.files[name]), s.hash(name); isLarge(name) {
			e[keys[1]], e["lfs"] = strings.Repeat("0", 40), map[string]any{keys[2]: s.hash(name)}
		}
	}
	return all
}

func (s *server) serveHub(w http.ResponseWriter, r *http.Request) {
	rest, isFile := strings.CutPrefix(r.URL.Path, "/"+repo+"/resolve/")
	_, name, _ := strings.Cut(rest, "/")
	w.Header().Set("X-Repo-Commit", s.commit)
	switch _, exists := s.files[name]; {
	case r.URL.Path == "/api/models/"+repo+"/revision/main" && s.api == "", r.URL.Path == "/api/models/"+repo && s.api == "names":
		_ = json.NewEncoder(w).Encode(map[string]any{"sha": s.commit, "siblings": s.entries()})
	case r.URL.Path == "/api/models/"+repo+"/tree/main" && s.api == "tree" && r.URL.Query().Has("cursor"):
		_ = json.NewEncoder(w).Encode(s.entries()[1:])
	case r.URL.Path == "/api/models/"+repo+"/tree/main" && s.api == "tree":
		w.Header().Set("Link", `<`+s.hub.URL+r.URL.Path+`?cursor=1>; rel="next"`)
		_ = json.NewEncoder(w).Encode(s.entries()[:1])
	case isFile && exists:
		if w.Header().Set(linkedHash, `"`+s.hash(name)+`"`); isLarge(name) {
			w.Header().Set("X-Linked-Size", fmt.Sprint(len(s.files[name])))
			http.Redirect(w, r, s.cdn.URL+"/cdn/"+name, http.StatusFound)
		} else {
			http.Redirect(w, r, "/small/"+name, http.StatusTemporaryRedirect)
		}
	case strings.HasPrefix(r.URL.Path, "/small/"):
		s.serveFile(w, r)
	default:
		http.NotFound(w, r)
	}
}

func (s *server) serveFile(w http.ResponseWriter, r *http.Request) {
	_, name, _ := strings.Cut(r.URL.Path[1:], "/")
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader([]byte(s.files[name])))
}

func (s *server) patience() patience { return patience{s.stall, time.Millisecond, 3} }

func (s *server) resolve(t *testing.T, model string) (string, error) {
	return resolve(t.Context(), model, Options{Log: &s.log}, s.patience())
}

// check resolves a model, and requires its snapshot to hold just these files.
func (s *server) check(t *testing.T, model string, want ...string) string {
	t.Helper()
	path, err := s.resolve(t, model)
	if err != nil {
		t.Fatal(err)
	}
	c := must(openCache(repo))
	var got []string
	for _, f := range c.present(s.commit) {
		if got = append(got, f.Name); string(must(os.ReadFile(c.path(s.commit, f.Name)))) != s.files[f.Name] {
			t.Errorf("%s has other bytes than the hub's", f.Name)
		}
	}
	if slices.Sort(want); !slices.Equal(got, want) {
		t.Errorf("%s brought %q, want %q", model, got, want)
	}
	return path
}

var weights = strings.Repeat("weights ", 4096)

func safetensorsFiles(t *testing.T) map[string]string {
	return map[string]string{
		configName: string(must(os.ReadFile(reference.Path(t, "models", "granitemoe", "hf", configName)))), "tokenizer.json": "{}", weightsName: weights,
	}
}
