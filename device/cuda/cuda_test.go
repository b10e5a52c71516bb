//go:build gpu

package cuda_test

import (
	"encoding/binary"
	"errors"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/cuda"
	"github.com/sluice/sluice/device/devicetest"
)

// The kernel adds one to the word that its parameter points to. It waits for the kernel ahead of
// it itself, so it may be launched with Overlap.
const incrementPTX = `
.version 7.8
.target sm_75
.address_size 64
.visible .entry increment(.param .align 8 .b8 p[8]) {
	.reg .u64 %at;
	.reg .u32 %word;
	ld.param.u64 %at, [p];
	// wait
	ld.volatile.global.u32 %word, [%at];
	add.u32 %word, %word, 1;
	st.global.u32 [%at], %word;
	ret;
}`

func module(ptx string) *device.Module {
	return &device.Module{Name: "test", PTX: func() (string, error) { return ptx, nil }}
}

func increment(dev device.Device, p device.Ptr) device.Kernel {
	ptx := incrementPTX
	if dev.Info().Capability >= 90 {
		ptx = strings.NewReplacer("sm_75", "sm_90", "// wait", "griddepcontrol.launch_dependents; griddepcontrol.wait;").Replace(ptx)
	}
	return device.Kernel{Name: "increment", Module: module(ptx), Params: binary.LittleEndian.AppendUint64(nil, uint64(p))}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func errorOf[T any](_ T, err error) error { return err }

func check(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func failsWith(t *testing.T, err error, text string) {
	t.Helper()
	t.Log(err)
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

// TestMain keeps the primary context alive, so that each test does not start a new one.
func TestMain(m *testing.M) {
	dev := must(cuda.Open(0))
	defer dev.Close()
	m.Run()
}

func openStream(t testing.TB) (device.Device, device.Stream) {
	dev := must(cuda.Open(0))
	s := must(dev.NewStream(device.Normal))
	t.Cleanup(func() { check(t, s.Close(), dev.Close()) })
	return dev, s
}

func TestTheGPUConforms(t *testing.T) {
	devicetest.Conformance(t, func(*testing.T) device.Device { return must(cuda.Open(0)) })
}

func TestTheDelayedGPUConforms(t *testing.T) {
	devicetest.Conformance(t, func(t *testing.T) device.Device {
		return devicetest.Watch(t, devicetest.Delay(must(cuda.Open(0)), 1))
	})
}

func TestAMissingGPUIsNamed(t *testing.T) {
	failsWith(t, errorOf(cuda.Open(99)), "no GPU 99")
	failsWith(t, errorOf(cuda.Open(-1)), "no GPU -1")
}

func TestAModuleCompilesOnce(t *testing.T) {
	dev, _ := openStream(t)
	var reads atomic.Int32
	m := &device.Module{PTX: func() (string, error) { reads.Add(1); return incrementPTX, nil }}
	errs := make([]error, 8)
	var all sync.WaitGroup
	for i := range errs {
		all.Go(func() { errs[i] = dev.Load(m) })
	}
	all.Wait()
	check(t, errs...)
	if reads.Load() != 1 {
		t.Errorf("the source was read %d times", reads.Load())
	}
}

func TestBadKernelsAreExplainedAndDoNoHarm(t *testing.T) {
	dev, s := openStream(t)
	failsWith(t, dev.Load(module(strings.Replace(incrementPTX, "add.u32", "nonsense.u32", 1))), "nonsense")
	failsWith(t, dev.Load(module(strings.Replace(incrementPTX, "7.8", "99.0", 1))), "update the driver")
	failsWith(t, dev.Load(nil), "no PTX")

	good := increment(dev, must(dev.Alloc(4)))
	for text, spoil := range map[string]func(*device.Kernel){
		"CUDA_ERROR_NOT_FOUND": func(k *device.Kernel) { k.Name = "absent" },
		"block [2048 0 0]":     func(k *device.Kernel) { k.Block[0] = 2048 },
		"out of range":         func(k *device.Kernel) { k.Grid[0] = 1<<32 + 1 },
		"of shared memory":     func(k *device.Kernel) { k.Shared = dev.Info().MaxShared + 1 },
	} {
		bad := good
		spoil(&bad)
		failsWith(t, s.Launch(good, bad), text)
	}
	check(t, s.Launch(good), s.Sync())
}

func TestKernelsMayOverlapAndTakeAllSharedMemory(t *testing.T) {
	dev, s := openStream(t)
	p, back := must(dev.Alloc(4)), must(dev.AllocPinned(4))
	k := increment(dev, p)
	check(t, s.Fill(p, 0, 4))
	for i := range 1000 {
		k.Overlap, k.Shared = i%7 != 0, i%3*dev.Info().MaxShared/2
		check(t, s.Launch(k, k))
	}
	check(t, s.Copy(back.Ptr, p, 4), s.Sync())
	if got := binary.LittleEndian.Uint32(back.Bytes); got != 2000 {
		t.Errorf("2000 increments gave %d", got)
	}
}

func TestHotCallsDoNotAllocate(t *testing.T) {
	dev, s := openStream(t)
	p, mem, e := must(dev.Alloc(4)), must(dev.AllocPinned(4)), must(dev.NewEvent())
	defer e.Close()
	list := []device.Kernel{increment(dev, p), increment(dev, p)}
	if n := testing.AllocsPerRun(100, func() {
		check(t, s.Copy(p, mem.Ptr, 4), s.Fill(p, 0, 4), s.Launch(list...), s.Record(e), s.Wait(e), errorOf(e.Done()), e.Sync(), s.Sync())
	}); n != 0 {
		t.Errorf("%v allocations a round", n)
	}
}

func TestAFaultPoisonsTheContext(t *testing.T) {
	const child = "SLUICE_TEST_POISON"
	if os.Getenv(child) == "" { // the process that runs this loses its GPU
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), child+"=1")
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	dev := must(cuda.Open(0))
	s, e, p, mem := must(dev.NewStream(device.Normal)), must(dev.NewEvent()), must(dev.Alloc(4)), must(dev.AllocPinned(4))
	check(t, s.Launch(increment(dev, 16)))
	for i, err := range []error{s.Sync(), s.Fill(p, 0, 4), e.Sync(), errorOf(dev.NewStream(device.High)), s.Close()} {
		if !errors.Is(err, device.ErrContextPoisoned) {
			t.Errorf("call %d returned %v", i, err)
		}
		failsWith(t, err, "CUDA_ERROR_ILLEGAL_ADDRESS")
	}
	check(t, e.Close(), dev.Free(p), dev.FreePinned(mem), dev.Close())
}
