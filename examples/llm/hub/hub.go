// Package hub finds a model by its name on Hugging Face, and downloads what is missing of it into
// the cache that huggingface_hub uses. Any number of processes, of either kind, may share that cache.
package hub

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/pkg/errors"
)

var (
	// ErrNotFound is matched by the error for a model or a quantisation that cannot be had.
	ErrNotFound = errors.New("not found")
	// ErrGated is matched by the error for a model whose owner must first grant access.
	ErrGated = errors.New("the model is gated")
	// ErrAmbiguous is matched by the error for a name that fits several quantisations.
	ErrAmbiguous = errors.New("name one quantisation")
)

// Options say how to tell the user of a download. None is used for a path, or for a model that is in the cache.
type Options struct {
	// Progress is told how many bytes of the whole download have arrived.
	Progress func(done, total int64)
	// Log gets a line before a download, and one for each retry or wait. If nil, it is standard error.
	Log io.Writer
}

// Resolve returns a path from which model can be opened. A path that exists is returned as it is.
// OWNER/NAME[:QUANT] is looked for in the cache, and only if it is not whole there, on the hub.
// Anything else, and a name whose OWNER is a folder here, gets the error of a missing file.
func Resolve(ctx context.Context, model string, opts Options) (path string, err error) {
	return resolve(ctx, model, opts, usualPatience())
}

var namePattern = regexp.MustCompile(`^([A-Za-z0-9][\w-]*)/(\w(?:[\w.-]*\w)?)(?::([\w./+-]+))?$`)

// isName reports whether a match of namePattern is not more likely a mistyped path.
func isName(owner, name string) bool {
	_, err := os.Lstat(owner)
	return err != nil && !strings.Contains(owner+"/"+name, "--") && !strings.Contains(name, "..") &&
		!slices.Contains([]string{".gguf", ".safetensors", ".json", ".bin"}, strings.ToLower(filepath.Ext(name)))
}

func resolve(ctx context.Context, model string, opts Options, p patience) (string, error) {
	_, err := os.Lstat(model)
	if err == nil {
		return model, nil
	}
	name := namePattern.FindStringSubmatch(model)
	if name == nil || !isName(name[1], name[2]) {
		return "", &os.PathError{Op: "open", Path: model, Err: errors.Unwrap(err)}
	}
	r := resolver{Options: opts, repo: name[1] + "/" + name[2], quant: name[3], patience: p}
	r.Log = cmp.Or[io.Writer](r.Log, os.Stderr)
	if r.cache, err = openCache(r.repo); err != nil {
		return "", err
	}
	path, err := r.resolve(ctx)
	return path, errors.Wrap(err, model)
}

// A resolver serves one call of [Resolve].
type resolver struct {
	Options
	repo, quant string
	patience    patience
	cache       cache
	client      *client
}

func (r *resolver) logf(format string, args ...any) { fmt.Fprintf(r.Log, format+"\n", args...) }

func (r *resolver) resolve(ctx context.Context) (_ string, err error) {
	cached, certain := r.cache.find(r.quant)
	switch {
	case certain, cached != "" && isOffline():
		return cached, nil
	case isOffline():
		return "", fmt.Errorf("%w as a path, or whole in %s, and HF_HUB_OFFLINE forbids a download", ErrNotFound, r.cache.dir)
	case cached != "": // the hub can tell whether it lacks a file, but is not worth a long wait
		r.client, err = newClient(r.repo, r.patience.brief(), r.logf)
	default:
		r.client, err = newClient(r.repo, r.patience, r.logf)
	}
	if err != nil {
		return "", err
	}
	defer r.client.http.CloseIdleConnections()
	l, err := r.client.list(ctx)
	if cached != "" && ctx.Err() == nil && (err != nil || !strings.HasPrefix(cached, r.cache.snapshot(l.Commit))) {
		return cached, nil // a model that works is never replaced by a newer one unasked
	} else if err != nil {
		return "", err
	}
	r.client.patience = r.patience
	return r.complete(ctx, l)
}

// complete downloads what the cache lacks of the listed revision.
func (r *resolver) complete(ctx context.Context, l listing) (string, error) {
	read := func(f file, limit int64) ([]byte, error) {
		if data, err := r.cache.read(l.Commit, f, limit); err == nil {
			return data, nil
		}
		return r.client.read(ctx, l.Commit, f, limit)
	}
	s, err := choose(l.Files, r.quant, read)
	if err != nil {
		return "", err
	}
	missing := slices.DeleteFunc(slices.Clone(s.files), func(f file) bool { return r.cache.has(l.Commit, f) })
	for i := range missing {
		if err := r.client.describe(ctx, l.Commit, &missing[i]); err != nil {
			return "", err
		}
	}
	if err := r.download(ctx, l.Commit, s, missing, read); err != nil {
		return "", err
	}
	if err := r.cache.record(l); err != nil && len(missing) > 0 { // a cache that is whole may be read-only
		return "", err
	}
	return r.cache.path(l.Commit, s.entry), nil
}

func isOffline() bool {
	return slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(strings.TrimSpace(os.Getenv("HF_HUB_OFFLINE"))))
}
