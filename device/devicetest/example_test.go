package devicetest_test

import (
	"fmt"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
)

// Failing each call in turn finds the error path that forgets to release something.
func ExampleFaulty() {
	careless := func(dev device.Device) error {
		p, err := dev.Alloc(100)
		if err != nil {
			return err
		}
		if _, _, err := dev.Memory(); err != nil {
			return err
		}
		return dev.Free(p)
	}
	for n, fired := 0, true; fired; n++ {
		dev := devicetest.NewFaulty(host.New())
		dev.FailAt(n)
		fmt.Println(careless(dev), dev.Leaks())
		fired = dev.Fired()
		dev.Close()
	}
	// Output:
	// call 0, Alloc: injected fault []
	// call 1, Memory: injected fault [device allocation of 100 bytes (call 0)]
	// <nil> []
}
