//go:build gpu

package cuda_test

import (
	"fmt"
	"runtime"
	"testing"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/cuda"
	"github.com/sluice/sluice/device/host"
)

// A program that already works with gorgonia.org/cu lends its context and a stream, and both are
// still its own afterwards.
func ExampleAdopt() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	context := must(cu.Device(0).MakeContext(cu.SchedAuto))
	defer context.Destroy() //nolint:errcheck // the example is over
	own := must(cu.MakeStream(cu.NonBlocking))
	buffer := must(cu.MemAlloc(4))

	dev := must(cuda.Adopt(context))
	stream := must(cuda.AdoptStream(dev, own))
	fmt.Println(stream.Fill(device.Ptr(buffer), 7, 4), stream.Close(), dev.Close())

	var back [4]byte
	fmt.Println(cu.MemcpyDtoH(unsafe.Pointer(&back), buffer, 4), back, own.Destroy())
	// Output:
	// <nil> <nil> <nil>
	// <nil> [7 7 7 7] <nil>
}

func TestOnlyAStreamOfTheSameContextIsAdopted(t *testing.T) {
	primary, s := openStream(t)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	context := must(cu.Device(0).MakeContext(cu.SchedAuto))
	defer func() { check(t, context.Destroy()) }()
	urgent := must(cu.MakeStreamWithPriority(-1, cu.NonBlocking))
	adopted, cpu := must(cuda.Adopt(context)), host.New()
	defer adopted.Close()
	defer cpu.Close()

	failsWith(t, errorOf(cuda.AdoptStream(primary, urgent)), "belongs to context")
	failsWith(t, errorOf(cuda.AdoptStream(cpu, urgent)), "Open or Adopt")
	failsWith(t, errorOf(cuda.AdoptStream(adopted, cu.NoStream)), "default stream")
	failsWith(t, errorOf(cuda.Adopt(cu.CUContext{})), "destroyed")
	if got := must(cuda.AdoptStream(adopted, urgent)).Priority(); got != device.High {
		t.Errorf("the priority is %d", got)
	}

	check(t, s.Fill(must(primary.Alloc(4)), 0, 4), s.Sync())
	if current := must(cu.CurrentContext()); current != context {
		t.Errorf("work on another context left %v current in place of the caller's %v", current, context)
	}
}
