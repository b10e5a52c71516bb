// Package needs skips tests that the system they run on cannot set up.
package needs

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"
)

// Symlinks skips the test on a Windows that makes no symbolic links. That takes a privilege, and Wine
// only pretends to.
func Symlinks(t testing.TB) {
	t.Helper()
	if runtime.GOOS != "windows" {
		return
	}
	dir := t.TempDir()
	link := filepath.Join(dir, "link")
	_ = os.Symlink(dir, link) // what counts is whether it leads anywhere
	if _, err := os.Stat(link); err != nil {
		t.Skip("this system makes no symbolic links")
	}
}

// UnlockedFiles skips the test on Windows, where a file that is open cannot be replaced or deleted,
// and one that is mapped cannot be cut short.
func UnlockedFiles(t testing.TB) {
	t.Helper()
	if runtime.GOOS == "windows" {
		t.Skip("this system locks files that are in use")
	}
}

// SteadyPools skips a test that counts allocations under the race detector, where a sync.Pool drops
// what it is given at random.
func SteadyPools(t testing.TB) {
	t.Helper()
	if raceDetector {
		t.Skip("the race detector drains pools")
	}
}
