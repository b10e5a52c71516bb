package disk

import (
	"cmp"
	"crypto/rand"
	"io"
	"os"
	"path/filepath"
	"strings"
)

// Replace gives a path new contents, whole or not at all, and durably. It removes what a process that was
// killed while doing the same has left.
func Replace(path string, write func(io.Writer) error) error {
	dir, prefix := filepath.Dir(path), ".partial-"+filepath.Base(path)+"-"
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), prefix) {
			err = cmp.Or(err, os.Remove(filepath.Join(dir, e.Name())))
		}
	}
	if err != nil {
		return err
	}
	f, err := os.Create(filepath.Join(dir, prefix+rand.Text()))
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	if err := cmp.Or(write(f), f.Sync(), f.Close()); err != nil {
		return err
	}
	return cmp.Or(Rename(f.Name(), path), SyncDir(dir))
}
