package cuda

import (
	"errors"
	"strings"
	"testing"

	"github.com/sluice/sluice/device"
)

func TestFilesArePinnedOnlyWhereThatIsPossibleAndSafe(t *testing.T) {
	module := func(release string) string {
		return "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  " + release + "  Release Build\nGCC version:  gcc version 12.2.0\n"
	}
	for _, c := range []struct {
		pinsReadOnly    bool
		version         int
		module, refusal string
	}{
		{true, 12080, module("570.86.15"), ""},
		{true, 13000, "", ""},
		{false, 13000, module("580.65.06"), "read-only"},
		{true, 12070, "", "before 570"},
		{true, 12080, module("565.57.01"), "before 570"},
	} {
		err := checkRegister(c.pinsReadOnly, c.version, c.module)
		if refused := errors.Is(err, device.ErrOutOfMemory) && strings.Contains(err.Error(), c.refusal); refused != (c.refusal != "") {
			t.Errorf("%+v gives %v", c, err)
		}
	}
}
