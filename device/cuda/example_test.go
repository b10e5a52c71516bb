package cuda_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/sluice/sluice/device/cuda"
	"github.com/sluice/sluice/device/host"
)

// A program uses the GPU in a build that has one, and the CPU in any other.
func ExampleOpen() {
	dev, err := cuda.Open(0)
	if errors.Is(err, cuda.ErrUnavailable) {
		dev = host.New()
	} else if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	fmt.Println(dev.Info().Processors > 0)
	// Output: true
}
