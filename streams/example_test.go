package streams_test

import (
	"fmt"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/streams"
)

func ExampleWithSize() {
	dev := host.New()
	defer dev.Close()
	pool := must(streams.WithSize(dev, 4))
	defer pool.Close()

	token := must(pool.Acquire(streams.Hints{Workload: streams.Short}))
	defer pool.Release(token)
	copies := must(pool.Acquire(streams.Hints{Workload: streams.Transfer}))
	defer pool.Release(copies)

	fmt.Println("urgent:", token.Priority() == device.High, "shared:", token == copies)
	// Output: urgent: true shared: false
}

func ExampleNewPerOwner() {
	dev := host.New()
	defer dev.Close()
	owners := streams.NewPerOwner(dev)
	defer owners.Close()

	stream := func(owner uint64) device.Stream {
		s := must(owners.Acquire(streams.Hints{Owner: owner}))
		defer owners.Release(s)
		return s
	}
	mine := stream(1)
	fmt.Println(stream(2) == mine, stream(1) == mine)
	// Output: false true
}
