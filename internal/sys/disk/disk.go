// Package disk does what package os leaves to each system: reading past the page cache, taking room
// ahead of time, files that go with the process, and renaming durably.
package disk

import (
	"crypto/rand"
	"os"
	"path/filepath"
)

// Block is what direct reads need their offsets, lengths and addresses to be multiples of.
const Block = 4096

// OpenDirect opens f again, for reads that bypass the page cache.
func OpenDirect(f *os.File) (*os.File, error) { return openDirect(f) }

// Open is os.OpenFile, but never waits, as that does for a pipe's other end.
func Open(path string, flag int) (*os.File, error) { return os.OpenFile(path, flag|noWait, 0o666) }

// CreateScratch makes a file in dir that is deleted when it is closed, or the process is killed.
func CreateScratch(dir string) (*os.File, error) {
	return createScratch(filepath.Join(dir, ".sluice-"+rand.Text()), os.O_RDWR|os.O_CREATE|os.O_EXCL)
}

// Allocate gives an empty file a size. On Linux and Windows it takes the room now, so that a full
// disk is met here and not on writing.
func Allocate(f *os.File, size int64) error { return allocate(f, size) }

// Rename gives a file a name in one step, in place of any that has it. After [SyncDir], the change
// survives a loss of power.
func Rename(from, to string) error { return rename(from, to) }

// SyncDir makes the names in a directory durable.
func SyncDir(dir string) error { return syncDir(dir) }
