package stress

import (
	"os"
	"runtime"
	"strings"
	"testing"
	"time"
)

// NoLeaks calls f, and ends the test if f leaves goroutines behind or, on Linux, holds a file under
// path open or mapped.
func NoLeaks(t testing.TB, path string, f func()) {
	t.Helper()
	before := runtime.NumGoroutine()
	f()
	for start := time.Now(); runtime.NumGoroutine() > before; time.Sleep(time.Millisecond) {
		if time.Since(start) > 10*time.Second { // one that was waited for may have yet to return
			stacks := make([]byte, 1<<20)
			t.Fatalf("%d goroutines became %d:\n%s", before, runtime.NumGoroutine(), stacks[:runtime.Stack(stacks, true)])
		}
	}
	descriptors, _ := os.ReadDir("/proc/self/fd")
	for _, fd := range descriptors {
		if name, _ := os.Readlink("/proc/self/fd/" + fd.Name()); strings.HasPrefix(name, path) {
			t.Fatalf("%s is still open", name)
		}
	}
	if mappings, _ := os.ReadFile("/proc/self/maps"); strings.Contains(string(mappings), path) {
		t.Fatalf("%s is still mapped", path)
	}
}
