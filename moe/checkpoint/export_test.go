package checkpoint

import (
	"os"
	"testing"
)

// InterceptReads has read serve every read of every checkpoint, for the length of the test.
func InterceptReads(t *testing.T, read func(f *os.File, dst []byte, offset int64) (int, error)) {
	plain := pread
	t.Cleanup(func() { pread = plain })
	pread = read
}
