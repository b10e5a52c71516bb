package device

// A Kernel is one launch. A [CPU] device reads Run, and a [CUDA] device the fields after it.
type Kernel struct {
	// Name appears in errors. On CUDA it is also the entry point in Module.
	Name string

	// Run does the work, on the stream's goroutine. A panic poisons the device.
	Run func(Host)

	Module      *Module
	Grid, Block [3]int // a zero counts as one
	Shared      int    // dynamic shared memory, in bytes
	Params      []byte // the entry point's single parameter, a struct passed by value
	// Overlap lets the kernel start before the one ahead of it has ended, on compute capability
	// 9.0 and up. The kernel must then wait for that one itself, with griddepcontrol.wait.
	Overlap bool
}

// Host is what a kernel sees of the CPU it runs on.
type Host interface {
	// Bytes returns the n bytes at p. It may be called from within Parallel.
	Bytes(p Ptr, n int) []byte
	// Parallel calls f for every task in [0, tasks), on all cores, and returns when all are done.
	// Calls that run at the same time have distinct workers, below Info.Processors.
	// It must not be nested.
	Parallel(tasks int, f func(task, worker int))
}

// A Module is a unit of CUDA code. A device compiles each *Module once.
type Module struct {
	Name string
	// PTX returns the module's source.
	PTX func() (string, error)
}
