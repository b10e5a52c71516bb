//go:build !race

package sysmem

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/sys/mmap"
)

func TestAConfinedProcessGetsItsAllowanceAndNoMoreUntilItIsReleased(t *testing.T) {
	const allowance = 1 << 30
	fits := func(bytes int) bool {
		mapping, err := mmap.Anonymous(bytes)
		return err == nil && mmap.Unmap(mapping) == nil
	}
	var stack unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_STACK, &stack) != nil || stack.Cur > 64<<20 || !fits(2*allowance) {
		t.Skip("ulimit -s or -v leaves no room between the allowance and twice as much")
	}
	release := Confine(allowance)
	within, beyond := fits(allowance), fits(2*allowance)
	release()
	if after := fits(2 * allowance); !within || beyond || !after {
		t.Errorf("the allowance fits: %v; twice as much fits: %v, and once released: %v", within, beyond, after)
	}
}
