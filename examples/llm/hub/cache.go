package hub

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/sys/disk"
)

// A cache is one model's folder, as huggingface_hub lays it out:
//
//	blobs/HASH                a file's bytes, or HASH.incomplete while they arrive
//	snapshots/COMMIT/NAME     a link to a blob
//	refs/main                 the commit
//	listings/COMMIT.json      ours alone: all files of the commit, to know without the hub which are needed
//	../.locks/FOLDER/HASH.lock
type cache struct{ dir string }

// fromEnvironment returns the path in the first variable that is set.
func fromEnvironment(names ...string) string {
	for _, name := range names {
		path := os.Getenv(name)
		if rest, ok := strings.CutPrefix(path, "~"); ok && (rest == "" || os.IsPathSeparator(rest[0])) {
			home, _ := os.UserHomeDir()
			return home + rest
		} else if path != "" {
			return path
		}
	}
	return ""
}

func homeFolder() (string, error) {
	if dir := fromEnvironment("HF_HOME"); dir != "" {
		return dir, nil
	} else if dir := fromEnvironment("XDG_CACHE_HOME"); dir != "" {
		return filepath.Join(dir, "huggingface"), nil
	}
	dir, err := os.UserHomeDir()
	return filepath.Join(dir, ".cache", "huggingface"), errors.Wrap(err, "set HF_HOME to a folder for models")
}

func openCache(repo string) (cache, error) {
	root := fromEnvironment("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
	if root == "" {
		home, err := homeFolder()
		if err != nil {
			return cache{}, err
		}
		root = filepath.Join(home, "hub")
	}
	return cache{filepath.Join(root, "models--"+strings.ReplaceAll(repo, "/", "--"))}, nil
}

func (c cache) snapshot(commit string) string { return filepath.Join(c.dir, "snapshots", commit) }
func (c cache) path(commit, name string) string {
	return filepath.Join(c.snapshot(commit), filepath.FromSlash(name))
}
func (c cache) blob(f file) string           { return filepath.Join(c.dir, "blobs", f.Hash) }
func (c cache) partial(f file) string        { return c.blob(f) + ".incomplete" }
func (c cache) ref() string                  { return filepath.Join(c.dir, "refs", "main") }
func (c cache) listing(commit string) string { return filepath.Join(c.dir, "listings", commit+".json") }

// sizeOf returns -1 for a file that is not there.
func sizeOf(path string) int64 {
	if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
		return info.Size()
	}
	return -1
}

func (c cache) has(commit string, f file) bool {
	size := sizeOf(c.path(commit, f.Name))
	return size == f.Size || f.Hash == "" && size >= 0
}

func (c cache) read(commit string, f file, limit int64) ([]byte, error) {
	if !c.has(commit, f) {
		return nil, fs.ErrNotExist
	}
	in, err := os.Open(c.path(commit, f.Name))
	if err != nil {
		return nil, err
	}
	defer in.Close()
	return io.ReadAll(io.LimitReader(in, limit))
}

// find returns the path of a model that has its weights and its vocabulary, from the main branch's snapshot if that has one.
// It is certain if the snapshot's listing is known: without it, a template may be missing, or another quantisation fit too.
func (c cache) find(quant string) (path string, certain bool) {
	main, _ := os.ReadFile(c.ref())
	commits := []string{strings.TrimSpace(string(main))}
	others, _ := os.ReadDir(c.snapshot(""))
	for _, other := range others {
		commits = append(commits, other.Name())
	}
	for _, commit := range commits {
		if !commitPattern.MatchString(commit) {
			continue
		}
		var l listing
		data, _ := os.ReadFile(c.listing(commit))
		if certain = json.Unmarshal(data, &l) == nil; !certain {
			l.Files = c.present(commit)
		}
		s, err := choose(l.Files, quant, func(f file, limit int64) ([]byte, error) { return c.read(commit, f, limit) })
		lacks := func(f file) bool { return !c.has(commit, f) }
		if err == nil && !slices.ContainsFunc(s.files, lacks) && (certain || s.entry != "" || slices.ContainsFunc(s.files, isVocabulary)) {
			return c.path(commit, s.entry), certain
		}
	}
	return "", false
}

func isVocabulary(f file) bool { return f.Name == "tokenizer.json" || f.Name == "tiktoken.model" }

func (c cache) present(commit string) (files []file) {
	_ = fs.WalkDir(os.DirFS(c.snapshot(commit)), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files = append(files, file{Name: name})
		}
		return nil // what cannot be read is not there
	})
	return files
}

// record notes which commit is the main branch, and what files it has.
func (c cache) record(l listing) error {
	data, err := json.Marshal(l)
	write := func(path string, data []byte) error {
		return replace(path, func(temporary string) error { return os.WriteFile(temporary, data, 0o666) })
	}
	return cmp.Or(err, write(c.listing(l.Commit), data), write(c.ref(), []byte(l.Commit)))
}

// link puts a blob in a snapshot.
func (c cache) link(commit string, f file) error {
	path := c.path(commit, f.Name)
	target, err := filepath.Rel(filepath.Dir(path), c.blob(f))
	if err != nil {
		return err
	}
	return replace(path, func(temporary string) error {
		// Windows lets few users make symbolic links.
		if runtime.GOOS != "windows" && os.Symlink(target, temporary) == nil || os.Link(c.blob(f), temporary) == nil {
			return nil
		}
		return os.Rename(c.blob(f), temporary)
	})
}

// replace makes a file under another name, and then gives it its own in one step.
func replace(path string, create func(temporary string) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	temporary := filepath.Join(filepath.Dir(path), "."+rand.Text())
	defer os.Remove(temporary)
	if err := create(temporary); err != nil {
		return err
	}
	return os.Rename(temporary, path)
}

// lock takes the lock on a blob, and calls waiting each time that it finds another holding it.
func (c cache) lock(ctx context.Context, f file, period time.Duration, waiting func()) (io.Closer, error) {
	path := filepath.Join(filepath.Dir(c.dir), ".locks", filepath.Base(c.dir), f.Hash+".lock")
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return nil, err
	}
	for {
		lock, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
		if err != nil {
			return nil, err
		}
		locked, err := disk.TryLock(lock)
		if err != nil || locked && isAt(lock, path) { // some file systems have no locks; the hash is still checked
			return lock, nil
		}
		lock.Close()
		waiting()
		if err := sleep(ctx, period); err != nil {
			return nil, err
		}
	}
}

// isAt reports whether f still has its name, which some holders remove as they leave.
func isAt(f *os.File, path string) bool {
	opened, errOpened := f.Stat()
	named, errNamed := os.Stat(path)
	return errOpened == nil && errNamed == nil && os.SameFile(opened, named)
}
