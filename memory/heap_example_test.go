package memory_test

import (
	"fmt"
	"log"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/memory"
)

func ExampleHeap() {
	dev := host.New()
	defer dev.Close()
	stream := orExit(dev.NewStream(device.Normal))
	defer stream.Close()
	heap := memory.NewHeap(dev, memory.HeapConfig{Pinned: true})
	defer heap.Close()

	// A block stays in place from Use to Done, while its work is being queued.
	block := orExit(heap.Alloc(stream, 4))
	err := stream.Fill(orExit(heap.Use(block, stream)), 7, 4)
	heap.Done(block)

	// Guard waits for that work, and lets the host look.
	fmt.Printf("%d %v\n", orExit(heap.Guard(block)).Bytes, err)
	heap.Unguard(block)
	// Output: [7 7 7 7] <nil>
}

func ExampleHeap_Cleanup() {
	dev := host.New()
	defer dev.Close()
	heap := memory.NewHeap(dev, memory.HeapConfig{})
	defer heap.Close()

	orExit(heap.Alloc(nil, 256<<10))         // lives on
	large := orExit(heap.Alloc(nil, 16<<20)) // outdates the first pool
	fmt.Println(heap.Free(large), heap.Stats().HeldBytes>>10, "KiB held")
	moved := orExit(heap.Cleanup(nil))
	fmt.Println(moved>>10, "KiB moved,", heap.Stats().HeldBytes>>10, "KiB held")
	// Output:
	// <nil> 17408 KiB held
	// 256 KiB moved, 256 KiB held
}

func ExampleWorkspacePool() {
	dev := host.New()
	defer dev.Close()
	stream := orExit(dev.NewStream(device.Normal))
	defer stream.Close()
	pool := memory.NewWorkspacePool(stream)
	defer pool.Close()

	zero := func(scratch device.Ptr) error { return stream.Fill(scratch, 0, 3000) }
	fmt.Println(pool.WithBucket(3000, zero))
	fmt.Println(pool.Ensure(3000))
	fmt.Println(pool.WithBucket(3000, zero))
	// Output:
	// false <nil>
	// 4096 <nil>
	// true <nil>
}

func ExampleLedger() {
	dev := host.New()
	defer dev.Close()
	heap := memory.NewHeap(dev, memory.HeapConfig{Ledger: memory.NewLedger(4096)})
	defer heap.Close()

	orExit(heap.AllocDedicated(3072))
	_, err := heap.AllocDedicated(2048)
	fmt.Println(err)
	// Output: out of memory: wanted 2048 bytes, with 3072 held and 1024 free
}

func ExamplePinnedBuffer() {
	dev := host.New()
	defer dev.Close()
	buf := orExit(memory.NewPinnedBuffer(dev, 6))
	defer buf.Close()
	stream := orExit(dev.NewStream(device.Normal))
	defer stream.Close()

	copy(buf.Bytes(), "tom")
	fmt.Println(stream.Copy(buf.DevicePtr().Add(3), buf.DevicePtr(), 3), stream.Sync())
	fmt.Printf("%s\n", buf.Bytes())
	// Output:
	// <nil> <nil>
	// tomtom
}

func orExit[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
