package train

import (
	"io"
	"io/fs"
	"os"

	"github.com/sluice/sluice/internal/sys/disk"
	"github.com/sluice/sluice/internal/sys/mmap"
)

// A fileSystem is all that a store asks of the disk, so that tests can fail any of it.
type fileSystem interface {
	Open(path string, flag int) (file, error)
	CreateScratch(dir string) (file, error)
	ReadDir(dir string) ([]fs.DirEntry, error)
	MkdirAll(dir string) error
	SyncDir(dir string) error
	Rename(from, to string) error
	Remove(path string) error
}

type file interface {
	io.ReaderAt
	io.WriteCloser
	Stat() (fs.FileInfo, error)
	Sync() error
	// Map gives an empty file a size, and returns its contents for mmap.Unmap.
	Map(size int64) ([]byte, error)
}

type osDisk struct{}

func (osDisk) Open(path string, flag int) (file, error)  { return asFile(disk.Open(path, flag)) }
func (osDisk) CreateScratch(dir string) (file, error)    { return asFile(disk.CreateScratch(dir)) }
func (osDisk) ReadDir(dir string) ([]fs.DirEntry, error) { return os.ReadDir(dir) }
func (osDisk) MkdirAll(dir string) error                 { return os.MkdirAll(dir, 0o777) }
func (osDisk) SyncDir(dir string) error                  { return disk.SyncDir(dir) }
func (osDisk) Rename(from, to string) error              { return disk.Rename(from, to) }
func (osDisk) Remove(path string) error                  { return os.Remove(path) }

type osFile struct{ *os.File }

func asFile(f *os.File, err error) (file, error) {
	if err != nil {
		return nil, err
	}
	return osFile{f}, nil
}

func (f osFile) Map(size int64) ([]byte, error) {
	if err := disk.Allocate(f.File, size); err != nil {
		return nil, err
	}
	return mmap.Writable(f.File, int(size))
}
