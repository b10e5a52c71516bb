package checkpoint

import (
	"io"
	"io/fs"
	"os"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/textfile"
)

// A file is one open file of weights, with what it looked like when its header was read.
type file struct {
	*os.File
	opened fs.FileInfo
}

// openFile opens a regular file, unless it is one of the things that a failed download leaves.
func openFile(path string) (*file, error) {
	// Opening a pipe would wait for a writer, so look first.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, errors.Errorf("%s is not a regular file", path)
	}
	osFile, err := os.Open(path)
	if target, _ := os.Readlink(path); errors.Is(err, fs.ErrNotExist) && target != "" {
		return nil, errors.Wrapf(fs.ErrNotExist, "%s is a link to %s, so download it again", path, target)
	}
	if err != nil {
		return nil, errors.WithStack(err)
	}
	f := &file{File: osFile}
	if f.opened, err = f.Stat(); err == nil {
		err = f.sniff()
	}
	if err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func (f *file) sniff() error {
	start := make([]byte, min(f.opened.Size(), textfile.HeadBytes))
	if err := f.read(start, 0); err != nil {
		return err
	}
	return textfile.CheckDownload(f.Name(), start)
}

// pread is the only way in which files are read. Tests replace it, to fail each read in turn.
var pread = (*os.File).ReadAt

// ReadAt reads bytes that the file had when it was opened. Unlike a mapping, pread turns a file
// that shrinks into a mere error.
func (f *file) ReadAt(dst []byte, offset int64) (int, error) {
	n, err := pread(f.File, dst, offset)
	if errors.Is(err, io.EOF) {
		return n, errors.Wrapf(io.ErrUnexpectedEOF, "%s was cut short while in use: reading %d bytes at %d", f.Name(), len(dst), offset)
	}
	return n, errors.WithStack(err)
}

func (f *file) read(dst []byte, offset int64) error {
	_, err := f.ReadAt(dst, offset)
	return err
}

// check fails if the file was written to since it was opened. One that was renamed, deleted or
// replaced by another passes, because the descriptor still reads the bytes it had.
func (f *file) check() error {
	now, err := f.Stat()
	switch {
	case err != nil:
		return errors.WithStack(err)
	case now.Size() != f.opened.Size():
		return errors.Errorf("%s changed while in use: it had %d bytes and has %d", f.Name(), f.opened.Size(), now.Size())
	case !now.ModTime().Equal(f.opened.ModTime()):
		return errors.Errorf("%s changed while in use: its modification time differs", f.Name())
	}
	return nil
}

// close may be called again.
func (f *file) close() error {
	if err := f.Close(); !errors.Is(err, os.ErrClosed) {
		return errors.WithStack(err)
	}
	return nil
}

// A place is where some bytes start.
type place struct {
	file   *file
	offset int64
	joined *joined // if set, the offset is among its bytes, and not the file's
}

func (p place) add(n int) place { return place{p.file, p.offset + int64(n), p.joined} }

func (p place) read(dst []byte) error {
	if p.joined != nil {
		return p.joined.read(int(p.offset), dst)
	}
	return p.file.read(dst, p.offset)
}

// files returns those that reading touches.
func (p place) files() []*file {
	if p.joined != nil && p.joined.scales.file != p.file {
		return []*file{p.file, p.joined.scales.file}
	}
	return []*file{p.file}
}

// ReadAt serves weights that are read once, and so checks the file at each read.
func (p place) ReadAt(dst []byte, offset int64) (int, error) {
	if err := p.add(int(offset)).read(dst); err != nil {
		return 0, err
	}
	for _, f := range p.files() {
		if err := f.check(); err != nil {
			return 0, err
		}
	}
	return len(dst), nil
}
