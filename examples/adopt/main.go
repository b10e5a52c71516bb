//go:build gpu

// Adopt is a program that already works with gorgonia.org/cu. It lends its context and two streams
// to a runtime, checks a layer's result against the CPU's, and goes on using them afterwards.
//
//	sh device/cuda/env.sh go run ./examples/adopt
package main

import (
	"errors"
	"fmt"
	"log"
	"runtime"

	"gorgonia.org/cu"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/cuda"
	"github.com/sluice/sluice/ops"
	"github.com/sluice/sluice/streams"
)

func main() {
	runtime.LockOSThread() // for this program's own calls to cu; Sluice needs no such care
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	context, err := cu.Device(0).MakeContext(cu.SchedAuto)
	if err != nil {
		return err
	}
	var own [2]cu.Stream // one will carry experts, and the other run kernels
	for i := range own {
		if own[i], err = cu.MakeStream(cu.NonBlocking); err != nil {
			return err
		}
	}

	if err := lend(context, own[:]); err != nil {
		return err
	}

	for _, s := range own {
		if err := errors.Join(s.Synchronize(), s.Destroy()); err != nil {
			return err
		}
	}
	fmt.Println("the context and its streams outlived the runtime")
	return context.Destroy()
}

// lend runs a layer in the caller's context and on its streams. Closing what wraps them leaves
// them alive.
func lend(context cu.CUContext, own []cu.Stream) error {
	dev, err := cuda.Adopt(context)
	if err != nil {
		return err
	}
	defer dev.Close()

	var adopted []device.Stream
	for _, s := range own {
		stream, err := cuda.AdoptStream(dev, s)
		if err != nil {
			return err
		}
		defer stream.Close()
		adopted = append(adopted, stream)
	}
	pool, err := streams.New(adopted)
	if err != nil {
		return err
	}
	defer pool.Close()

	return compareWithCPU(ops.Streams(pool), ops.ExpertShare(0.25))
}
