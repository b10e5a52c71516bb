package bench_test

import (
	"cmp"
	"flag"
	"fmt"
	"log"
	"os"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/cuda"
	"github.com/sluice/sluice/device/host"
)

// dev is the best device. It is opened once, so that no benchmark pays for starting a GPU.
var dev device.Device

func TestMain(m *testing.M) {
	flag.Parse()
	var err error
	if dev, err = cuda.Open(0); errors.Is(err, cuda.ErrUnavailable) {
		dev = host.New()
	} else if err != nil {
		log.Fatal(err)
	}
	if flag.Lookup("test.bench").Value.String() != "" {
		fmt.Println("device:", dev.Info().Name) // benchstat reads such lines as configuration
	}
	m.Run()
	if err := cmp.Or(os.RemoveAll(modelDir), dev.Close()); err != nil {
		log.Fatal(err)
	}
}

// check stops at the first of errs that is not nil. It is cheap enough for a timed loop.
func check(tb testing.TB, errs ...error) {
	if err := cmp.Or(errs...); err != nil {
		tb.Helper()
		tb.Fatal(err)
	}
}

func newStream(b *testing.B) device.Stream {
	s, err := dev.NewStream(device.Normal)
	check(b, err)
	b.Cleanup(func() { check(b, s.Close()) })
	return s
}
