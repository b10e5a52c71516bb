//go:build !race

package sysmem

import (
	"testing"

	"github.com/sluice/sluice/internal/sys/mmap"
)

func TestAConfinedProcessGetsItsAllowanceAndNoMoreUntilItIsReleased(t *testing.T) {
	const allowance = 1 << 30
	fits := func(bytes int) bool {
		mapping, err := mmap.Anonymous(bytes)
		return err == nil && mmap.Unmap(mapping) == nil
	}
	release := Confine(allowance)
	within, beyond := fits(allowance), fits(2*allowance)
	release()
	if after := fits(2 * allowance); !within || beyond || !after {
		t.Errorf("the allowance fits: %v; twice as much fits: %v, and once released: %v", within, beyond, after)
	}
}
