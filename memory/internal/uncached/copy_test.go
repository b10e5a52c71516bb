package uncached_test

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/sluice/sluice/memory/internal/uncached"
)

func TestCopyAgreesWithTheBuiltInAtEveryAlignmentAndLength(t *testing.T) {
	src := make([]byte, 300)
	for i := range src {
		src[i] = byte(1 + rand.N(255))
	}
	for at := range 65 {
		for n := range 290 {
			got, want := make([]byte, 400), make([]byte, 400)
			uncached.Copy(got[at:at+n], src[at%7:])
			if copy(want[at:at+n], src[at%7:]); !bytes.Equal(got, want) {
				t.Fatalf("%d bytes at %d differ", n, at)
			}
		}
	}
}
