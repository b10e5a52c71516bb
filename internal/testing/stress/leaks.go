package stress

import (
	"os"
	"runtime/pprof"
	"slices"
	"strings"
	"testing"
	"time"
)

// NoLeaks calls f, and ends the test if f leaves goroutines behind or, on Linux, holds a file under
// path open or mapped.
func NoLeaks(t testing.TB, path string, f func()) {
	t.Helper()
	before := len(goroutines())
	f()
	for start := time.Now(); len(goroutines()) > before; time.Sleep(time.Millisecond) {
		if time.Since(start) > 10*time.Second { // one that was waited for may have yet to return
			t.Fatalf("%d goroutines became these:\n%s", before, strings.Join(goroutines(), "\n\n"))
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

// goroutines returns their stacks, less that of the clock for the tokenizer's patterns. A process
// has one of those, which stops by itself some time after the last match.
func goroutines() []string {
	var stacks strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&stacks, 2) // a Builder does not fail
	return slices.DeleteFunc(strings.Split(stacks.String(), "\n\n"), func(stack string) bool {
		return strings.Contains(stack, "regexp2/v2.extendClock")
	})
}
