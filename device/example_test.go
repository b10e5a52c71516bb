package device_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/host"
)

// An event orders one stream's work after another's, and the host waits for neither.
func ExampleEvent() {
	dev := host.New()
	defer dev.Close()
	writer, err1 := dev.NewStream(device.Normal)
	reader, err2 := dev.NewStream(device.Normal)
	written, err3 := dev.NewEvent()
	buffer, err4 := dev.Alloc(4)
	result, err5 := dev.AllocPinned(4)
	if err := errors.Join(err1, err2, err3, err4, err5); err != nil {
		log.Print(err)
		return
	}

	fmt.Println(writer.Fill(buffer, 7, 4), writer.Record(written))
	fmt.Println(reader.Wait(written), reader.Copy(result.Ptr, buffer, 4))
	fmt.Printf("%v %d\n", reader.Sync(), result.Bytes)
	// Output:
	// <nil> <nil>
	// <nil> <nil>
	// <nil> [7 7 7 7]
}
