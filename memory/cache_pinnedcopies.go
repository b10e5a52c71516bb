package memory

import (
	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// A file may hold a part in a form that only its source can read, such as a transposed matrix, or the
// device may not pin files. The host tier reads such a part once, into pinned memory, and then has it
// as it has the others.

// A copiedPart is such a part, and its place in a piece.
type copiedPart struct {
	key            ExpertKey
	part, at, size int
}

// coverCopies returns pieces with room for each part that the listed layers have no extent for.
func coverCopies(layers []Layer, extents [][]fileSpan, pieceSize int) (pieces []*pinnedPiece) {
	last := &pinnedPiece{fileSpan: fileSpan{size: pieceSize}} // so that the first part starts a piece
	for layer, spans := range extents {
		parts := layers[layer].Slot.parts
		for i, s := range spans {
			size := parts[i%len(parts)].size
			if s.file != nil || size == 0 {
				continue
			}
			if last.size+size > pieceSize {
				last = new(pinnedPiece)
				pieces = append(pieces, last)
			}
			last.copies = append(last.copies, copiedPart{ExpertKey{layer, i / len(parts)}, i % len(parts), last.size, size})
			last.size += padTo(size, partAlignment)
		}
	}
	return pieces
}

// An unreadError is a source's failure to fill a piece, as opposed to a refusal to pin it.
type unreadError struct{ error }

func (e unreadError) Unwrap() error { return e.error }

// readCopies fills a pinned piece.
func (p *pinnedPiece) readCopies(layers []Layer) error {
	for _, c := range p.copies {
		if err := c.read(layers[c.key.Layer].Source, p.mem); err != nil {
			return unreadError{errors.Wrapf(err, "loading part %d of expert %d of layer %d", c.part, c.key.Expert, c.key.Layer)}
		}
	}
	return nil
}

func (c copiedPart) read(source Source, piece device.Pinned) (err error) {
	defer sourcePanic(&err)
	return source.ReadPart(c.key.Expert, c.part, 0, piece.Bytes[c.at:][:c.size:c.size])
}

// addCopies gives each part that was copied its one run.
func (f pinnedFiles) addCopies(layers []Layer, pieces []*pinnedPiece) {
	for _, p := range pieces {
		if p.mem.Bytes == nil {
			continue
		}
		for _, c := range p.copies {
			f[c.key.Layer][c.key.Expert*len(layers[c.key.Layer].Slot.parts)+c.part] = []device.Pinned{p.run(c.at, c.size)}
		}
	}
}
