package cuda

import (
	"regexp"
	"strconv"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// Before this release, the driver marks even read-only pages dirty when it unpins them, and the
// system then writes a mapped model back to its file.
const (
	safeRelease = 570
	safeVersion = 12080 // CUDA 12.8, which came with it
)

var moduleRelease = regexp.MustCompile(`^NVRM version:.*?\s(\d{3,})\.\d+`)

// checkRegister returns why files must not be pinned in place, if they must not. It takes whether
// the GPU can pin read-only pages, the driver's CUDA version, and the kernel module's description of
// itself, if any. The module may be older than the version says, under a forward compatibility package.
func checkRegister(pinsReadOnly bool, version int, module string) error {
	release := safeRelease
	if match := moduleRelease.FindStringSubmatch(module); match != nil {
		release, _ = strconv.Atoi(match[1])
	}
	switch {
	case !pinsReadOnly:
		return errors.Wrap(device.ErrOutOfMemory, "this GPU cannot pin a read-only mapping")
	case version < safeVersion || release < safeRelease:
		return errors.Wrapf(device.ErrOutOfMemory, "a driver before %d would write a pinned mapping back to its file", safeRelease)
	}
	return nil
}
