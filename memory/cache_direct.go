package memory

import (
	"cmp"
	"io"
	"log/slog"
	"os"
	"sync"
	"unsafe"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/sys/disk"
)

// directFiles reads extents past the page cache. A file that refuses, at open or at any read, is
// left to its source from then on.
//
// Parts seldom start on a block, so reads go through a buffer. Beside a disk, the copy is free.
type directFiles struct {
	open    func(*os.File) (directFile, error)
	log     *slog.Logger
	warn    sync.Once
	buffers sync.Pool // of *[]byte

	mu     sync.Mutex
	twins  map[*os.File]directFile // nil for a file that refused
	opened []directFile
}

type directFile interface {
	io.ReaderAt
	io.Closer
}

func openDirect(f *os.File) (directFile, error) { return disk.OpenDirect(f) }

func newDirectFiles(log *slog.Logger) *directFiles {
	return &directFiles{open: openDirect, log: log, twins: map[*os.File]directFile{}}
}

// read fills dst with a range of an expert, and reports whether it could.
func (d *directFiles) read(layer *Layer, expert int, r partRange, dst []byte) bool {
	if d == nil {
		return false
	}
	f, at := layer.extent(expert, r.part)
	if f == nil || at < 0 {
		return false
	}
	twin := d.twin(f)
	if twin == nil {
		return false
	}
	at += int64(r.offset)
	skip := int(at % disk.Block)
	size := padTo(skip+len(dst), disk.Block)
	buffer := d.buffer(size)
	defer d.buffers.Put(buffer)
	// The last block of a file comes back short, with an error that does not matter.
	if n, err := twin.ReadAt((*buffer)[:size], at-int64(skip)); n < skip+len(dst) {
		if !errors.Is(err, io.EOF) { // of which the source can say more
			d.mu.Lock()
			defer d.mu.Unlock()
			d.refused(f, err)
		}
		return false
	}
	copy(dst, (*buffer)[skip:])
	return true
}

func (d *directFiles) twin(f *os.File) directFile {
	d.mu.Lock()
	defer d.mu.Unlock()
	if twin, tried := d.twins[f]; tried {
		return twin
	}
	twin, err := d.open(f)
	if err != nil {
		d.refused(f, err)
		return nil
	}
	d.twins[f], d.opened = twin, append(d.opened, twin)
	return twin
}

func (d *directFiles) refused(f *os.File, err error) {
	d.twins[f] = nil
	d.warn.Do(func() { d.log.Warn("O_DIRECT was refused, so reads are buffered", "file", f.Name(), "cause", err) })
}

// buffer returns at least size bytes that start on a block.
func (d *directFiles) buffer(size int) *[]byte {
	if b, ok := d.buffers.Get().(*[]byte); ok && len(*b) >= size {
		return b
	}
	b := make([]byte, size+2*disk.Block)
	b = b[-uintptr(unsafe.Pointer(&b[0]))%disk.Block:]
	return &b
}

func (d *directFiles) close() (err error) {
	if d == nil {
		return nil
	}
	for _, f := range d.opened {
		err = cmp.Or(err, f.Close())
	}
	return err
}
