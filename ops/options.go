package ops

import (
	"io"
	"log/slog"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/ops/internal/exec"
	"github.com/sluice/sluice/streams"
)

// An Option changes a default of [NewRuntime]. Only the choice of device and [Exact]
// affect the bits of a result.
type Option func(*config) error

type config struct {
	exec.Config
	device     device.Device
	deviceName string
}

func set(f func(*config)) Option {
	return func(c *config) error {
		f(c)
		return nil
	}
}

// DeviceName picks the device by name: "cpu", "cuda", "cuda:1", or the default, "auto", which is
// the first GPU in a build with the tag gpu and otherwise the CPU.
func DeviceName(name string) Option { return set(func(c *config) { c.deviceName = name }) }

// Device runs on dev, which the caller closes after the runtime.
func Device(dev device.Device) Option { return set(func(c *config) { c.device = dev }) }

// Streams takes streams from a, and runs on its device. The caller closes both after the runtime.
func Streams(a streams.Allocator) Option { return set(func(c *config) { c.Streams = a }) }

// ExpertMemory sets the size of the arena that experts are cached in on the device. Less than one
// expert means one. By default it takes what is free, less room for scratch and [Runtime.Reserve],
// and where the device shares the RAM, for the rest of the machine.
func ExpertMemory(bytes int) Option {
	return func(c *config) error { return setBytes(&c.Experts, "expert memory", bytes) }
}

// ExpertShare sets the size of the arena as a fraction, from 0 to 1, of all experts' bytes.
func ExpertShare(fraction float64) Option {
	return func(c *config) error { return setShare(&c.Experts, "expert memory", fraction) }
}

// HostMemory sets how much RAM may be pinned to hold experts on their way to a GPU. With zero they
// are read from their source at each miss. By default it is all experts, or half the free RAM if less.
func HostMemory(bytes int) Option {
	return func(c *config) error { return setBytes(&c.Host, "host memory", bytes) }
}

// HostShare is [HostMemory] as a fraction, from 0 to 1, of all experts' bytes.
func HostShare(fraction float64) Option {
	return func(c *config) error { return setShare(&c.Host, "host memory", fraction) }
}

func setBytes(b *exec.Budget, what string, bytes int) error {
	if bytes < 0 {
		return errors.Errorf("%s cannot be %d bytes", what, bytes)
	}
	*b = exec.Budget{Set: true, Bytes: bytes}
	return nil
}

func setShare(b *exec.Budget, what string, fraction float64) error {
	if !(fraction >= 0 && fraction <= 1) {
		return errors.Errorf("the share of %s must be from 0 to 1, not %v", what, fraction)
	}
	*b = exec.Budget{Set: true, Share: fraction}
	return nil
}

// MemoryLimit caps the device memory of everything but the arena: dense weights, values, KV caches
// and scratch. Zero, the default, leaves only the device's own limit.
func MemoryLimit(bytes int) Option {
	return func(c *config) error {
		if bytes < 0 {
			return errors.Errorf("the memory limit cannot be %d bytes", bytes)
		}
		c.MemoryLimit = bytes
		return nil
	}
}

// NoRelocation keeps the heap from moving values in order to release pages.
func NoRelocation() Option { return set(func(c *config) { c.NoRelocation = true }) }

// RingSlots sets how many experts can be on their way from a source to a GPU at once.
func RingSlots(n int) Option { return set(func(c *config) { c.RingSlots = n }) }

// Policy sets how the cache chooses what to evict. It calls newPolicy for each size of slot in each
// tier, and needs a new policy each time.
func Policy(newPolicy func() memory.Policy) Option {
	return set(func(c *config) { c.Arena = append(c.Arena, memory.WithPolicy(newPolicy)) })
}

// DirectIO reads experts past the page cache, where the file system allows it.
func DirectIO() Option {
	return set(func(c *config) { c.Arena = append(c.Arena, memory.WithDirectIO()) })
}

// Exact keeps activations in float32 where they would be rounded to 8 or 16 bits. It is slower.
func Exact() Option { return set(func(c *config) { c.Exact = true }) }

// ShareMisses has the CPU compute some of the experts that a GPU misses while decoding, even where it has
// not been measured to help. By default it does so only where it has. No bit of a result changes.
func ShareMisses() Option { return set(func(c *config) { c.Sharing = exec.ShareAlways }) }

// NoShareMisses leaves all experts to the GPU, and the CPU's cores idle.
func NoShareMisses() Option { return set(func(c *config) { c.Sharing = exec.ShareNever }) }

// ShareThreads limits how many threads compute the experts that a GPU misses. Zero means most cores.
func ShareThreads(n int) Option {
	return func(c *config) error {
		if n < 0 {
			return errors.Errorf("cannot share misses among %d threads", n)
		}
		c.Threads = n
		return nil
	}
}

// Logger receives the runtime's few messages, such as the size of the arena or that pinning was
// refused. By default the warnings among them go to [slog.Default], and the rest are dropped.
func Logger(l *slog.Logger) Option { return set(func(c *config) { c.Logger = l }) }

// TraceTo writes which experts each token chose to w, as a gzipped trace that is complete once the
// runtime is closed. All layers must have the same number of experts and top-k, and be loaded
// before the first run.
func TraceTo(w io.Writer, model string) Option {
	return func(c *config) error {
		if w == nil {
			return errors.New("the trace's writer is nil")
		}
		c.Recorder = exec.NewRecorder(w, model)
		return nil
	}
}
