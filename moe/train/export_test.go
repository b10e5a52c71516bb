package train

import (
	"io/fs"
	"os"
	"sync"
	"syscall"

	"github.com/sluice/sluice/moe"
)

// A FaultyDisk is the real one, but that an operation can be made to fail.
type FaultyDisk struct {
	// Before, if not nil, is called ahead of each operation.
	Before func(op string)

	mu      sync.Mutex
	left    int // operations until one fails, counting that one
	lasting bool
	fired   bool
	open    int
	work    *os.File
}

// ErrFull is what a FaultyDisk fails with.
const ErrFull = syscall.ENOSPC

func (d *FaultyDisk) New(dir string, o Optimizer, layers ...moe.Layer) (*Store, error) {
	return newOn(d, dir, o, layers...)
}

func (d *FaultyDisk) Resume(dir, from string) (*Store, error) { return resumeOn(d, dir, from) }

// FailAt fails the nth operation from now, where 0 is the next, and if lasting all that follow. A
// negative n calls off the fault.
func (d *FaultyDisk) FailAt(n int, lasting bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.left, d.lasting, d.fired = n+1, lasting, false
}

func (d *FaultyDisk) Fired() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.fired
}

// OpenFiles returns how many files are open.
func (d *FaultyDisk) OpenFiles() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.open
}

// LoseWorkingFile makes the latest mapping fault, as it does when its disk fails.
func (d *FaultyDisk) LoseWorkingFile() error { return d.work.Truncate(0) }

func (d *FaultyDisk) fault(op string) error {
	if d.Before != nil {
		d.Before(op)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.left--; d.left == 0 || d.fired && d.lasting {
		d.fired = true
		return &fs.PathError{Op: op, Path: "faulty", Err: ErrFull}
	}
	return nil
}

func try[T any](d *FaultyDisk, op string, f func() (T, error)) (v T, err error) {
	if err := d.fault(op); err != nil {
		return v, err
	}
	return f()
}

func (d *FaultyDisk) do(op string, f func() error) error {
	if err := d.fault(op); err != nil {
		return err
	}
	return f()
}

func (d *FaultyDisk) count(files int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.open += files
}

func (d *FaultyDisk) Open(path string, flag int) (file, error) {
	return d.watch(try(d, "open", func() (file, error) { return osDisk{}.Open(path, flag) }))
}

func (d *FaultyDisk) CreateScratch(dir string) (file, error) {
	return d.watch(try(d, "open", func() (file, error) { return osDisk{}.CreateScratch(dir) }))
}

func (d *FaultyDisk) watch(f file, err error) (file, error) {
	if err != nil {
		return nil, err
	}
	d.count(1)
	return faultyFile{d, f.(osFile)}, nil
}

func (d *FaultyDisk) ReadDir(dir string) ([]fs.DirEntry, error) {
	return try(d, "readdir", func() ([]fs.DirEntry, error) { return osDisk{}.ReadDir(dir) })
}

func (d *FaultyDisk) MkdirAll(dir string) error {
	return d.do("mkdir", func() error { return osDisk{}.MkdirAll(dir) })
}

func (d *FaultyDisk) SyncDir(dir string) error {
	return d.do("sync", func() error { return osDisk{}.SyncDir(dir) })
}

func (d *FaultyDisk) Rename(from, to string) error {
	return d.do("rename", func() error { return osDisk{}.Rename(from, to) })
}

func (d *FaultyDisk) Remove(path string) error {
	return d.do("remove", func() error { return osDisk{}.Remove(path) })
}

type faultyFile struct {
	disk *FaultyDisk
	real osFile
}

func (f faultyFile) ReadAt(b []byte, at int64) (int, error) {
	return try(f.disk, "read", func() (int, error) { return f.real.ReadAt(b, at) })
}

// Write writes half, as a disk does that fills up.
func (f faultyFile) Write(b []byte) (int, error) {
	if err := f.disk.fault("write"); err != nil {
		n, _ := f.real.Write(b[:len(b)/2])
		return n, err
	}
	return f.real.Write(b)
}

func (f faultyFile) Stat() (fs.FileInfo, error) { return try(f.disk, "stat", f.real.Stat) }
func (f faultyFile) Sync() error                { return f.disk.do("sync", f.real.Sync) }

func (f faultyFile) Map(size int64) ([]byte, error) {
	f.disk.work = f.real.File
	return try(f.disk, "map", func() ([]byte, error) { return f.real.Map(size) })
}

// Close always closes.
func (f faultyFile) Close() error {
	f.disk.count(-1)
	err := f.real.Close()
	return f.disk.do("close", func() error { return err })
}
