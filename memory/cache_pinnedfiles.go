package memory

import (
	"cmp"
	"io"
	"os"
	"slices"
	"sort"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/sys/mmap"
)

// A fileSpan is a range of a file's bytes.
type fileSpan struct {
	file         *os.File
	offset, size int
}

func (s fileSpan) end() int { return s.offset + s.size }

// listExtents returns where each part lies, by layer and then by expert and part. A layer that is
// not in files, or that may change, has no list.
func listExtents(layers []Layer) (extents [][]fileSpan, err error) {
	defer sourcePanic(&err)
	extents = make([][]fileSpan, len(layers))
	for i := range layers {
		l := &layers[i]
		if l.Extent == nil || l.Version != nil {
			continue
		}
		spans := make([]fileSpan, l.Experts*len(l.Slot.parts))
		for j := range spans {
			expert, part := j/len(l.Slot.parts), j%len(l.Slot.parts)
			if size := l.Slot.parts[part].size; size > 0 {
				if f, offset := l.extent(expert, part); f != nil {
					spans[j] = fileSpan{f, int(offset), size}
				}
			}
		}
		extents[i] = spans
	}
	return extents, nil
}

// coverExtents returns pieces that start on a page, do not overlap, and cover the extents and
// little else. Those of one file are adjacent and in order.
func coverExtents(extents [][]fileSpan, pieceSize int) ([]*pinnedPiece, error) {
	var files []*os.File
	byFile := map[*os.File][]fileSpan{}
	for _, s := range slices.Concat(extents...) {
		if s.file == nil {
			continue
		}
		if byFile[s.file] == nil {
			files = append(files, s.file)
		}
		byFile[s.file] = append(byFile[s.file], s)
	}
	var pieces []*pinnedPiece
	pieceSize = padTo(pieceSize, os.Getpagesize())
	for _, f := range files {
		if err := checkExtents(f, byFile[f]); err != nil {
			return nil, err
		}
		for _, s := range mergeToPages(byFile[f]) {
			for at := s.offset; at < s.end(); at += pieceSize {
				pieces = append(pieces, &pinnedPiece{fileSpan: fileSpan{f, at, min(pieceSize, s.end()-at)}})
			}
		}
	}
	return pieces, nil
}

// checkExtents keeps mappings inside their file, as touching a page past its end is fatal.
func checkExtents(f *os.File, spans []fileSpan) error {
	info, err := f.Stat()
	if err != nil {
		return errors.WithStack(err)
	}
	for _, s := range spans {
		if s.offset < 0 || s.offset > int(info.Size())-s.size {
			return errors.Wrapf(io.ErrUnexpectedEOF, "%s has %d bytes, but an expert has %d at offset %d",
				f.Name(), info.Size(), s.size, s.offset)
		}
	}
	return nil
}

// mergeToPages widens spans of one file to whole pages, and joins those that then touch or nearly do. So a
// file that has a few scales after each matrix does not take a call for each.
func mergeToPages(spans []fileSpan) []fileSpan {
	const gapShare = 256 // a gap is pinned too if the span after it is that many times as large
	slices.SortFunc(spans, func(a, b fileSpan) int { return cmp.Compare(a.offset, b.offset) })
	var merged []fileSpan
	page := os.Getpagesize()
	for _, s := range spans {
		start := s.offset - s.offset%page
		if len(merged) == 0 || start > merged[len(merged)-1].end()+s.size/gapShare {
			merged = append(merged, fileSpan{file: s.file, offset: start})
		}
		last := &merged[len(merged)-1]
		last.size = max(last.size, padTo(s.end(), page)-last.offset)
	}
	return merged
}

// register maps the span and pins it. Mapping reads it in, which would otherwise happen under the
// driver's lock.
func (s fileSpan) register(dev device.Device) (device.Pinned, error) {
	mapping, err := mmap.ReadOnly(s.file, int64(s.offset), s.size)
	if err != nil {
		return device.Pinned{}, errors.Wrapf(err, "mapping %s", s.file.Name())
	}
	mem, err := dev.Register(mapping)
	if err != nil {
		_ = mmap.Unmap(mapping) // the first failure is the one to report
		return device.Pinned{}, err
	}
	return mem, nil
}

func unregisterFile(dev device.Device, mem device.Pinned) error {
	return cmp.Or(dev.Unregister(mem), mmap.Unmap(mem.Bytes))
}

// pinnedFiles holds the runs that make up each part, by layer and then by expert and part. A part
// that is not pinned whole has none. A run is what one copy can take, since none may span two pieces.
// Its capacity reaches to the end of its own.
type pinnedFiles [][][]device.Pinned

func newPinnedFiles(extents [][]fileSpan, pieces []*pinnedPiece) pinnedFiles {
	byFile := map[*os.File][]*pinnedPiece{}
	for _, p := range pieces {
		byFile[p.file] = append(byFile[p.file], p)
	}
	files := make(pinnedFiles, len(extents))
	for layer, spans := range extents {
		for _, s := range spans {
			files[layer] = append(files[layer], s.runsIn(byFile[s.file]))
		}
	}
	return files
}

func (s fileSpan) runsIn(pieces []*pinnedPiece) (runs []device.Pinned) {
	i := sort.Search(len(pieces), func(i int) bool { return pieces[i].end() > s.offset })
	for at := s.offset; at < s.end(); i++ {
		p := pieces[i]
		if p.mem.Bytes == nil {
			return nil
		}
		size := min(s.end(), p.end()) - at
		runs = append(runs, p.run(at-p.offset, size))
		at += size
	}
	return runs
}

func (p *pinnedPiece) run(at, size int) device.Pinned {
	return device.Pinned{Bytes: p.mem.Bytes[at : at+size : p.size], Ptr: p.mem.Ptr.Add(at)}
}

func (f pinnedFiles) runs(k ExpertKey, part, parts int) []device.Pinned {
	if k.Layer >= len(f) || f[k.Layer] == nil {
		return nil
	}
	return f[k.Layer][k.Expert*parts+part]
}

// cover reports whether every part of the layers' experts is pinned.
func (f pinnedFiles) cover(layers []Layer) bool {
	for layer, l := range layers {
		for e := range l.Experts {
			for i, part := range l.Slot.parts {
				if part.size > 0 && f.runs(ExpertKey{layer, e}, i, len(l.Slot.parts)) == nil {
					return false
				}
			}
		}
	}
	return true
}
