package host_test

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/sys/mmap"
	"github.com/sluice/sluice/internal/testing/needs"
)

func TestTheCPUConforms(t *testing.T) {
	for name, threads := range map[string]int{"one thread": 1, "two threads": 2, "eight threads": 8} {
		t.Run(name, func(t *testing.T) {
			devicetest.Conformance(t, func(*testing.T) device.Device { return withThreads(threads) })
		})
	}
}

func withThreads(n int) *host.Device {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(n))
	return host.New()
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// run runs one kernel on a device of four threads.
func run(kernel func(device.Host)) error {
	dev := withThreads(4)
	defer dev.Close()
	s := must(dev.NewStream(device.Normal))
	return errors.Join(s.Launch(device.Kernel{Name: "test", Run: kernel}), s.Sync())
}

func expectPoison(t *testing.T, err error, text string) {
	t.Helper()
	if !errors.Is(err, device.ErrContextPoisoned) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want a poisoning with %q", err, text)
	}
}

// onEveryWorker returns only if all four workers take part at once.
func onEveryWorker(h device.Host, f func(worker int)) {
	var all sync.WaitGroup
	all.Add(4)
	h.Parallel(4, func(_, worker int) {
		all.Done()
		all.Wait()
		f(worker)
	})
}

func TestParkedWorkersWakeAndSlowOnesAreAwaited(t *testing.T) {
	var runs [4]int
	err := run(func(h device.Host) {
		for round := range 20 {
			time.Sleep(time.Duration(round) * 20 * time.Microsecond)
			onEveryWorker(h, func(worker int) {
				time.Sleep(time.Duration(worker) * 100 * time.Microsecond)
				runs[worker]++
			})
		}
	})
	if err != nil || runs != [4]int{20, 20, 20, 20} {
		t.Errorf("the workers ran %v tasks, with error %v", runs, err)
	}
}

func TestAFaultOnAnyWorkerPoisonsTheDevice(t *testing.T) {
	for victim := range 4 {
		expectPoison(t, run(func(h device.Host) {
			onEveryWorker(h, func(worker int) {
				if worker == victim {
					h.Bytes(0x8000, 1)[0] = 1
				}
			})
		}), "memory fault at address 0x8000")
	}
}

func TestNestedParallelPoisonsTheDevice(t *testing.T) {
	expectPoison(t, run(func(h device.Host) {
		h.Parallel(2, func(int, int) { h.Parallel(2, func(int, int) {}) })
	}), "nested")
}

func TestCopyingFromATruncatedFileDoesNotKillTheProcess(t *testing.T) {
	needs.UnlockedFiles(t)
	const size = 4 << 20
	f := must(os.Create(filepath.Join(t.TempDir(), "weights")))
	defer f.Close()
	mapping := must(mmap.ReadOnly(f, 0, size))
	defer mmap.Unmap(mapping) //nolint:errcheck // the test is over
	dev := host.New()
	defer dev.Close()
	s := must(dev.NewStream(device.Normal))
	expectPoison(t, errors.Join(s.Copy(must(dev.Alloc(size)), must(dev.Register(mapping)).Ptr, size), s.Sync()), "copying 4194304 bytes")
}

func TestCloseEndsEveryGoroutine(t *testing.T) {
	before := runtime.NumGoroutine()
	if err := run(func(h device.Host) { onEveryWorker(h, func(int) {}) }); err != nil {
		t.Fatal(err)
	}
	for start := time.Now(); runtime.NumGoroutine() > before; time.Sleep(time.Millisecond) {
		if time.Since(start) > 5*time.Second {
			t.Fatalf("%d goroutines, and %d before", runtime.NumGoroutine(), before)
		}
	}
}

// BenchmarkParallel times a call whose tasks do nothing.
func BenchmarkParallel(b *testing.B) {
	dev := host.New()
	defer dev.Close()
	s, tasks := must(dev.NewStream(device.Normal)), 4*dev.Info().Processors
	b.ReportAllocs()
	if err := errors.Join(s.Launch(device.Kernel{Run: func(h device.Host) {
		for range b.N {
			h.Parallel(tasks, func(int, int) {})
		}
	}}), s.Sync()); err != nil {
		b.Fatal(err)
	}
}

// BenchmarkRoundTrip times launching a kernel and waiting for it.
func BenchmarkRoundTrip(b *testing.B) {
	dev := host.New()
	defer dev.Close()
	s, tasks := must(dev.NewStream(device.Normal)), 4*dev.Info().Processors
	list := []device.Kernel{{Run: func(h device.Host) { h.Parallel(tasks, func(int, int) {}) }}}
	b.ReportAllocs()
	for b.Loop() {
		if err := errors.Join(s.Launch(list...), s.Sync()); err != nil {
			b.Fatal(err)
		}
	}
}
