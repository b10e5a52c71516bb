package moe

import "os"

// Part names one array of an expert.
type Part int

// The parts of an expert. Matrices have the layer's weight types, and biases are little-endian
// float32. A matrix whose type keeps its scales apart, such as [F8_APART], has them as a part of their
// own. An [FFN] says which parts exist, and a [Source] is asked for no other.
const (
	Gate Part = iota // Width×Hidden
	Up               // Width×Hidden
	Down             // Hidden×Width
	GateBias
	UpBias
	DownBias
	GateScales
	UpScales
	DownScales

	Parts // how many there are
)

// A Source supplies the bytes of one layer's experts, whenever the cache lacks them.
type Source interface {
	// ReadExpert fills dst with the bytes of one part of an expert, from offset on. It is called
	// from many goroutines at once, with ranges that need not respect rows or blocks.
	ReadExpert(expert int, part Part, offset int, dst []byte) error
}

// A FileSource is a Source that can say where a part lies in a file, so that it can be pinned in
// place or read with O_DIRECT.
type FileSource interface {
	Source
	// Extent returns the file and offset at which the part lies whole, or nil if it has to be
	// converted on reading. The file stays the source's.
	Extent(expert int, part Part) (f *os.File, offset int64)
}

// A CheckedSource is a Source whose bytes something else might alter, such as a file.
type CheckedSource interface {
	Source
	// Check returns an error if the bytes may have changed since the source was opened. Every run
	// of the source's layer ends by calling it, and after one error all of them fail.
	Check() error
}

// A VersionedSource is a Source whose experts change between runs, as they do in training.
type VersionedSource interface {
	Source
	// Version returns a number that changes whenever the expert's bytes do.
	Version(expert int) uint64
}

// A TrainableSource is a Source of float32 experts that learn: every backward pass through the
// layer hands it the gradients of the experts that saw tokens. Package train has one.
//
// Its methods are called from many goroutines at once, and must not keep their slices.
type TrainableSource interface {
	VersionedSource
	// BeginRun is called when a run first needs the experts, which must then stay as they are until
	// EndRun. A nested run has already begun on some other source, so to avoid a deadlock it must not
	// be made to wait for an update that has yet to start.
	BeginRun(nested bool) error
	// AddGradient adds grad to the gradient of one part of an expert, from the value at index start on.
	AddGradient(expert int, part Part, start int, grad []float32) error
	// AddProduct adds gradᵀ·x to the gradient of one matrix of an expert. Both have a row for each
	// token, and for a few tokens they are far smaller than their product.
	AddProduct(expert int, part Part, grad, x []float32) error
	// EndRun follows each BeginRun that succeeded. If the run failed after it began a backward pass
	// through the layer, so that what it added cannot be trusted, err is why. Otherwise it is nil.
	EndRun(err error)
}
