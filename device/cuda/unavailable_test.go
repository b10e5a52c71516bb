//go:build !gpu

package cuda_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/sluice/sluice/device/cuda"
)

func TestOpenSaysHowToBuild(t *testing.T) {
	if _, err := cuda.Open(0); !errors.Is(err, cuda.ErrUnavailable) || !strings.Contains(err.Error(), "env.sh") {
		t.Errorf("got %v", err)
	}
}
