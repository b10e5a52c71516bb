// Package cuda implements [device.Device] on NVIDIA GPUs of compute capability 7.5 and up, with
// gorgonia.org/cu and the CUDA driver.
//
// It needs cgo and the build tag gpu. The script env.sh, in this package's folder, finds the
// toolkit and sets both up:
//
//	sh device/cuda/env.sh go build ./...
//
// Such a binary needs only the driver to run, and exits at start if there is no GPU. In any other
// build, [Open] returns [ErrUnavailable].
package cuda

import (
	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// ErrUnavailable means that the program was built without CUDA support.
var ErrUnavailable = errors.New("this build has no CUDA support")

// Open returns the GPU with the given ordinal, counted from zero. The device works in the GPU's
// primary context, which it shares with other CUDA libraries in the process.
func Open(ordinal int) (device.Device, error) { return open(ordinal) }
