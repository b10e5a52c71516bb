//go:build !gpu

package cuda

import (
	"fmt"

	"github.com/sluice/sluice/device"
)

func open(int) (device.Device, error) {
	return nil, fmt.Errorf("%w: build with the tag gpu and a CUDA toolkit, as `sh device/cuda/env.sh go build` does", ErrUnavailable)
}
