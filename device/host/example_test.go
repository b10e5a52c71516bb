package host_test

import (
	"fmt"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/host"
)

func Example() {
	dev := host.New()
	defer dev.Close()
	stream := must(dev.NewStream(device.Normal))
	mem := must(dev.AllocPinned(6))

	squares := device.Kernel{Name: "squares", Run: func(h device.Host) {
		out := h.Bytes(mem.Ptr, 6)
		h.Parallel(len(out), func(i, _ int) { out[i] = byte(i * i) })
	}}
	fmt.Println(stream.Launch(squares), stream.Sync())
	fmt.Printf("%d\n", mem.Bytes)
	// Output:
	// <nil> <nil>
	// [0 1 4 9 16 25]
}
