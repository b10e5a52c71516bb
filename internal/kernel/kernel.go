// Package kernel names the arithmetic that Sluice needs, apart from where it runs. Packages cpu
// and cuda turn a list of these operations into launches, and kerneltest holds both to the same
// answers.
//
// Unless a field says otherwise, an address points to a row-major array of float32, aligned to 4
// bytes, and an output overlaps nothing else. Zero stands for an optional array that is absent.
// Callers check shapes and ids, and pass no empty arrays; kernels run bare.
//
// The bits of a token's result depend on the device, the shapes of the weights and the token's own
// data. They never depend on addresses, on timing, on which operations share a list, or on which
// other tokens share an operation. That is why no budget and no batch changes a model's output.
//
// Some operations have a field Decode, which says that their tokens are being decoded and are no
// prompt. A GPU has other kernels for those, which round differently. The CPU takes no notice.
package kernel

import (
	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
)

// An Op is a pointer to one of this package's operation types.
type Op interface{ op() }

// ErrNoKernel means that a backend cannot lower an operation.
var ErrNoKernel = errors.New("there is no kernel for this")

// A Backend turns operations into launches for one kind of device. It is safe for concurrent use.
type Backend interface {
	// Prepare does ahead of time whatever the first use of these weight types would wait for.
	Prepare(types []quant.Type) error
	// Scratch returns the bytes of Workspace.Scratch that Lower needs for ops.
	Scratch(ops []Op) int
	// Lower appends to dst launches that have the effect of running ops in order. It may fuse
	// operations, but every output is still written. The launches may refer to ops, which the
	// caller therefore leaves unchanged. They may take over the Params of any launches that are left
	// in dst's spare capacity.
	Lower(dst []device.Kernel, ops []Op, ws Workspace) ([]device.Kernel, error)
}

// Workspace is device memory that the launches of one list may use as they like.
type Workspace struct {
	Scratch device.Ptr // aligned to device.Alignment, with undefined contents
	// Counters points to CounterBytes of zeros, which each launch leaves zero again. It lets the
	// last block of a grid find out that it is the last.
	Counters device.Ptr
}

// CounterBytes is the size of Workspace.Counters.
const CounterBytes = 16 << 10

// Limits that every backend serves, and that callers enforce.
const (
	MaxExperts     = 4096 // in a layer
	MaxTopK        = 64
	MaxHeadDim     = 512  // and a multiple of 8, as the next two are
	MaxLatentKey   = 64   // the HeadDim of a latent Attention
	MaxDeltaDim    = 256  // of a head in a DeltaRule or a ChannelDelta
	MaxConv        = 8    // taps in a delta net's CausalConv
	MaxCandidates  = 256  // of a TopK
	MaxCachedPairs = 1024 // of a CachedExperts
)
