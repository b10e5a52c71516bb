//go:build !race

package sysmem

import (
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// Confine has the system refuse the process more than about that many further bytes, until release
// is called. The Go runtime ends a process that is refused memory.
//
// It limits the address space, since a limit on data does not stop the runtime from mapping a range
// that it has reserved. So it allows for what the runtime maps ahead, and for a few threads' stacks.
func Confine(bytes int) (release func()) {
	const ahead, threads = 128 << 20, 4
	var before, stack unix.Rlimit
	used := readTable(os.DirFS("/"), "proc/self/status")["VmSize:"] << 10
	if used == 0 || unix.Getrlimit(unix.RLIMIT_AS, &before) != nil {
		return func() {}
	}
	limit := uint64(used + bytes + ahead)
	if unix.Getrlimit(unix.RLIMIT_STACK, &stack) == nil && stack.Cur <= math.MaxInt/threads {
		limit += threads * stack.Cur
	}
	// Moving a soft limit below the hard one cannot fail.
	_ = unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: min(limit, before.Cur), Max: before.Max})
	return func() { _ = unix.Setrlimit(unix.RLIMIT_AS, &before) }
}
