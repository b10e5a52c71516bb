package memory_test

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/memory"
)

// letterExperts is a source in which expert 0 is all a's, expert 1 all b's, and so on.
type letterExperts struct{}

func (letterExperts) ReadPart(expert, _, _ int, dst []byte) error {
	for i := range dst {
		dst[i] = 'a' + byte(expert)
	}
	return nil
}

// A step that needs three experts runs in two waves through two slots.
func ExampleExpertCache() {
	ctx, dev := context.Background(), host.New()
	defer dev.Close()
	stream, err := dev.NewStream(device.Normal)
	if err != nil {
		log.Panic(err)
	}
	defer stream.Close()

	layer := memory.Layer{Experts: 8, Slot: memory.NewSlotLayout(4), Source: letterExperts{}}
	arena, cache, err := memory.NewDeviceArena(dev, 2*layer.Slot.Size(), []memory.Layer{layer}, 2)
	if err == nil {
		err = cache.Fill(ctx, nil)
	}
	if err != nil {
		log.Panic(err)
	}

	step := memory.Request{Layer: 0, Experts: []int{5, 1, 7}}
	compute := func(experts []memory.Placed) (err error) {
		for _, p := range experts {
			step.Experts = slices.DeleteFunc(step.Experts, func(e int) bool { return e == p.Expert })
			err = cmp.Or(err, stream.Launch(device.Kernel{Name: "print", Run: func(h device.Host) {
				fmt.Printf("expert %d is %s\n", p.Expert, h.Bytes(p.Addr, 4))
			}}))
		}
		return err
	}
	wave := func(lease *memory.Lease) error {
		// The hits compute while the misses travel.
		if err := cmp.Or(compute(lease.Hits()), lease.Await(ctx, stream)); err != nil {
			return err
		}
		return compute(lease.Misses())
	}
	for ; len(step.Experts) > 0; step.Wave++ {
		lease, err := cache.Acquire(ctx, step)
		if err == nil {
			err = cmp.Or(wave(lease), lease.Release(stream))
		}
		if err != nil {
			log.Panic(err)
		}
	}

	if err := arena.Free(); err != nil { // waits for the kernels
		log.Panic(err)
	}
	stats := cache.Stats()
	fmt.Println(stats.Hits, "hit and", stats.Misses, "misses in", step.Wave, "waves")
	// Output:
	// expert 1 is bbbb
	// expert 5 is ffff
	// expert 7 is hhhh
	// 1 hit and 2 misses in 2 waves
}
