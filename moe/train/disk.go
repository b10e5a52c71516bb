package train

import (
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// A disk is all that a store asks of the file system, so that tests can fail any of it.
type disk interface {
	Open(path string, flag int) (file, error)
	ReadDir(dir string) ([]fs.DirEntry, error)
	MkdirAll(dir string) error
	Rename(from, to string) error
	Remove(path string) error
}

type file interface {
	io.ReaderAt
	io.WriteCloser
	Stat() (fs.FileInfo, error)
	Sync() error
	// Map gives an empty file a size, and returns its contents for unix.Munmap.
	Map(size int64) ([]byte, error)
}

const createNew = os.O_RDWR | os.O_CREATE | os.O_EXCL

type osDisk struct{}

func (osDisk) ReadDir(dir string) ([]fs.DirEntry, error) { return os.ReadDir(dir) }
func (osDisk) MkdirAll(dir string) error                 { return os.MkdirAll(dir, 0o777) }
func (osDisk) Rename(from, to string) error              { return os.Rename(from, to) }
func (osDisk) Remove(path string) error                  { return os.Remove(path) }

func (osDisk) Open(path string, flag int) (file, error) {
	f, err := os.OpenFile(path, flag|unix.O_NONBLOCK, 0o666) // or a pipe would wait for a writer
	if err != nil {
		return nil, err
	}
	return osFile{f}, nil
}

type osFile struct{ *os.File }

func (f osFile) Map(size int64) ([]byte, error) {
	if err := allocate(f.File, size); err != nil {
		return nil, err
	}
	return unix.Mmap(int(f.Fd()), 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}
