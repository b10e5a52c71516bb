// Package device is the contract between Sluice and the processor it computes on: memory,
// pinned memory, streams, events and kernel launch.
//
// All work goes through a [Device], so a wrapper around one sees all work. Package host
// implements it on the CPU, package cuda on NVIDIA GPUs, and package devicetest checks an
// implementation and wraps one to delay or fail its work.
//
// # Failure
//
// A call that returns an error has done nothing, and the device remains usable. The exception is
// an error that matches [ErrContextPoisoned]: work that was already queued has failed, and every
// later call that queues or waits for work fails too. Memory can still be released.
//
// Every method of every type here may be called from any goroutine at any time.
package device

// Ptr is an address that kernels and copies can use: device memory, or pinned host memory.
// The host must not dereference it. Zero is no address.
type Ptr uint64

// Add returns the address n bytes past p.
func (p Ptr) Add(n int) Ptr { return p + Ptr(n) }

// Alignment is the least alignment, in bytes, of every allocation.
const Alignment = 256

// Pinned is page-locked host memory, under both of its names.
type Pinned struct {
	Bytes []byte // what the host reads and writes
	Ptr   Ptr    // what kernels and copies use for Bytes[0]
}

// Kind says which form of [Kernel] a device runs.
type Kind int

// The kinds of device.
const (
	CPU Kind = iota
	CUDA
)

// Info describes a device. It never changes.
type Info struct {
	Name string
	Kind Kind
	// Integrated reports that the device shares the host's memory, so that kernels read pinned
	// memory at full speed. Equal addresses do not show this: discrete GPUs have them too.
	Integrated bool
	Processors int // worker threads on a CPU, multiprocessors on a GPU
	Capability int // CUDA compute capability, 75 for 7.5
	MaxShared  int // the most shared memory that a CUDA block can ask for, in bytes
}

// Priority orders the kernels of streams that compete for a device. It does not affect copies.
type Priority int

// The priorities of a stream.
const (
	Normal Priority = iota
	High
)

// A Device owns memory and runs work on it.
//
// Releasing memory is no fence: the caller first waits for the work that uses it.
type Device interface {
	Info() Info
	// Memory returns the bytes that Alloc could still hand out, and the device's total.
	Memory() (free, total int, err error)

	// Alloc returns n > 0 bytes of device memory with undefined contents.
	Alloc(n int) (Ptr, error)
	Free(Ptr) error

	// AllocPinned returns n > 0 bytes of pinned memory with undefined contents.
	AllocPinned(n int) (Pinned, error)
	FreePinned(Pinned) error

	// Register pins a read-only mapping that starts at a page boundary. Ranges may not overlap,
	// and one copy may not span two of them. A device that cannot do this safely refuses every
	// mapping with [ErrOutOfMemory], and may still have AllocPinned.
	Register(mapping []byte) (Pinned, error)
	Unregister(Pinned) error

	// Load compiles a module ahead of its first launch, which would otherwise do so.
	Load(*Module) error

	NewStream(Priority) (Stream, error)
	NewEvent() (Event, error)

	// Close releases the device. Its streams must be idle.
	Close() error
}

// A Stream runs work in the order it was queued, concurrently with the host and other streams.
type Stream interface {
	// Device returns the device that made the stream.
	Device() Device
	Priority() Priority

	// Copy queues a copy of n bytes between any two addresses. The ranges must not overlap.
	Copy(dst, src Ptr, n int) error
	// Fill queues setting n bytes to value.
	Fill(dst Ptr, value byte, n int) error
	// Launch queues kernels, and keeps neither the slice nor their Params. After an error, some
	// of the first may have been queued.
	Launch(kernels ...Kernel) error

	// Record makes e stand for all the work queued so far, in place of what it stood for.
	Record(e Event) error
	// Wait holds back later work until what e stands for at the time of the call is done.
	Wait(e Event) error

	// Sync returns once the work queued so far is done.
	Sync() error
	// Close waits for queued work and releases the stream.
	Close() error
}

// An Event stands for a point in a stream's work. One that was never recorded is done. It may be
// recorded again or closed while streams still wait for what it stood for.
type Event interface {
	Done() (bool, error)
	Sync() error
	Close() error
}
