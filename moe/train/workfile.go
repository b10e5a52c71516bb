package train

import (
	"cmp"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/dustin/go-humanize"
	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/sys/mmap"
)

// An array is a tensor in the working file.
type array = safetensors.Tensor

// A workFile holds a store's arrays. They are placed first, and then the file is created.
//
// Updates go through a mapping: it saves two copies of every value, and writes to one file would
// take turns. The cache's reads use pread, which is safe to race with closing.
type workFile struct {
	arrays  []array // those that a save holds
	size    int64
	file    file
	mapping []byte
}

const pageBytes = 4096

// place makes room for an array, which is saved unless it has no name.
func (w *workFile) place(name string, dtype safetensors.DType, shape ...int) array {
	a := array{Name: name, DType: dtype, Shape: shape, Offset: w.size}
	w.size = min(w.size+(a.Size()+pageBytes-1)&^(pageBytes-1), 1<<61) // more than any disk, less than overflow
	if name != "" {
		w.arrays = append(w.arrays, a)
	}
	return a
}

// create makes the file, full of zeros. Even a killed process leaves nothing behind.
func (w *workFile) create(d fileSystem, dir string) (err error) {
	dir = cmp.Or(dir, os.TempDir())
	if w.file, err = d.CreateScratch(dir); err == nil {
		w.mapping, err = w.file.Map(w.size)
	}
	return errors.Wrapf(err, "making a working file of %s in %s", humanize.IBytes(uint64(w.size)), dir)
}

func (w *workFile) close() (err error) {
	if w.mapping != nil {
		err = mmap.Unmap(w.mapping)
	}
	if w.file != nil {
		err = cmp.Or(err, w.file.Close())
	}
	return errors.Wrap(err, "closing the working file")
}

// bytes returns an array's memory, which Go code may touch only under [guard].
func (w *workFile) bytes(a array) []byte { return w.mapping[a.Offset:][:a.Size():a.Size()] }

// cast views values as another type, for which they must be aligned.
func cast[To, From byte | float32 | float64 | int64](values []From) []To {
	n := len(values) * int(unsafe.Sizeof(From(0))) / int(unsafe.Sizeof(To(0)))
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(values))), n)
}

// guard calls f, and turns a panic into an error. That includes a fault in the mapping, which is how
// a disk reports its errors there.
func guard(f func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch p := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = errors.New("the working file could not be read or written: its disk is full or failing")
		default:
			err = errors.Errorf("panic: %v", p)
		}
	}()
	return f()
}

// spread does tasks 0 to n-1 on all cores, under [guard], until one fails.
func spread(n int, do func(task int) error) error {
	var next atomic.Int64
	errs := make([]error, max(min(n, runtime.GOMAXPROCS(0)), 1))
	work := func(worker int) {
		errs[worker] = guard(func() error {
			defer next.Store(int64(n))
			for task := int(next.Add(1)) - 1; task < n; task = int(next.Add(1)) - 1 {
				if err := do(task); err != nil {
					return err
				}
			}
			return nil
		})
	}
	var helpers sync.WaitGroup
	for worker := 1; worker < len(errs); worker++ {
		helpers.Go(func() { work(worker) })
	}
	work(0)
	helpers.Wait()
	return cmp.Or(errs...)
}

func ceilDiv(n, by int) int { return (n + by - 1) / by }
