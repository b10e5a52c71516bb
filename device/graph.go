package device

// A Graph is a list of kernels that is prepared once and launched many times.
type Graph interface {
	// Launch is s.Launch of the kernels, for any stream of the device that captured them. One launch
	// must have run before the next is queued.
	Launch(s Stream) error
	// Close releases the graph. The caller first waits for its launches.
	Close() error
}

// A Capturer is a [Stream] whose device launches a prepared list faster than its kernels one by one.
type Capturer interface {
	// Capture is the function [Capture].
	Capture(kernels []Kernel) (Graph, error)
}

// Capture returns a graph of kernels, which the caller must leave unchanged. It queues nothing on s.
func Capture(s Stream, kernels []Kernel) (Graph, error) {
	if c, ok := s.(Capturer); ok && len(kernels) > 0 {
		return c.Capture(kernels)
	}
	return kernelList(kernels), nil
}

type kernelList []Kernel

func (l kernelList) Launch(s Stream) error { return s.Launch(l...) }
func (kernelList) Close() error            { return nil }
