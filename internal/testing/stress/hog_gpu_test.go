//go:build gpu

package stress

import (
	"bufio"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/cuda"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

var hog = flag.Bool("hog", false, "take all the GPU's memory for a while, which starves its other users")

const hogVariable = "SLUICE_TEST_HOG"

// TestMain lets the test binary be the other process too.
func TestMain(m *testing.M) {
	if os.Getenv(hogVariable) == "" {
		os.Exit(m.Run())
	}
	dev := must(cuda.Open(0))
	var held []device.Ptr
	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); fmt.Println("done") {
		for ; orders.Text() == "give" && len(held) > 0; held = held[1:] {
			must(0, dev.Free(held[0]))
		}
		for size := 1 << 40; orders.Text() == "take" && size >= 1<<20; {
			if p, err := dev.Alloc(size); err == nil {
				held = append(held, p)
			} else {
				size /= 2
			}
		}
	}
}

// startHog returns functions that make another process take all the GPU's free memory, and give it back.
func startHog(t *testing.T) (take, giveBack func()) {
	cmd := exec.CommandContext(t.Context(), must(os.Executable()))
	cmd.Env, cmd.Stderr = append(os.Environ(), hogVariable+"=1"), os.Stderr
	orders, replies := must(cmd.StdinPipe()), bufio.NewScanner(must(cmd.StdoutPipe()))
	check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the end of the test has killed it
	order := func(what string) func() {
		return func() {
			if fmt.Fprintln(orders, what); !replies.Scan() {
				t.Fatal("the other process has ended")
			}
		}
	}
	return order("take"), order("give")
}

func TestAnotherProcessTakesTheGPUsMemory(t *testing.T) {
	if !*hog {
		t.Skip("needs -hog, and a GPU that nobody else is using")
	}
	path, dev := Hybrid(t).Save(), devicetest.Watch(t, must(cuda.Open(0)))
	take, giveBack := startHog(t)

	t.Run("before loading", func(t *testing.T) {
		ckpt, rt := must(checkpoint.Open(path)), must(ops.NewRuntime(ops.Device(dev)))
		defer func() { check(t, rt.Close()); check(t, ckpt.Close()) }()
		take()
		_, err := llm.Load(rt, ckpt, llm.Options{})
		if giveBack(); !errors.Is(err, device.ErrOutOfMemory) {
			t.Fatalf("got %v, want ErrOutOfMemory", err)
		}
		t.Log(err)
		_, err = llm.Load(rt, ckpt, llm.Options{})
		check(t, err)
	})

	want := Resident(t, path, dev)
	for _, tier := range Tiers(dev) {
		t.Run("before each stage/"+tier.Name, func(t *testing.T) {
			t.Log(runShortOfMemory(t, &Scenario{Path: path, Options: tier.on(dev)}, want, take, giveBack), "stages ran out of memory")
		})
	}

	t.Run("before a long prompt", func(t *testing.T) {
		_, models := load(t, Tiers(dev)[0].on(dev), path)
		s, twin, prompt := must(models[0].NewSequence()), must(models[0].NewSequence()), make([]int, 4096)
		must(s.Append(t.Context(), []int{1, 2, 3}))
		must(twin.Append(t.Context(), []int{1, 2, 3}))
		take()
		_, err := s.Append(t.Context(), prompt)
		if giveBack(); !errors.Is(err, device.ErrOutOfMemory) {
			t.Fatalf("got %v, want ErrOutOfMemory", err)
		}
		t.Log(err)
		if !sameBits(must(s.Append(t.Context(), prompt)), must(twin.Append(t.Context(), prompt))) {
			t.Error("the logits differ from those of a sequence that never failed")
		}
	})
}
