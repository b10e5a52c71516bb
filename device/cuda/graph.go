//go:build gpu

package cuda

// #include "driver.h"
import "C"

import (
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

// A graph is an executable CUDA graph.
type graph struct {
	gpu *gpu

	mu     sync.Mutex // the driver leaves it to callers to keep threads apart here
	handle C.handle   // zero once closed
}

// Capture implements [device.Capturer].
func (s *stream) Capture(kernels []device.Kernel) (device.Graph, error) {
	if err := contract.Kernels(device.CUDA, kernels); err != nil {
		return nil, err
	}
	if err := s.gpu.state.Err(); err != nil {
		return nil, err
	}
	l := &s.launcher
	l.mu.Lock()
	defer l.mu.Unlock()
	params, err := l.layOut(s.gpu, kernels)
	if err != nil {
		return nil, err
	}
	result := C.sluice_capture(s.gpu.handle, &l.list[0], C.int(len(l.list)), params)
	if err := s.gpu.check(result.status); err != nil {
		return nil, errors.Wrapf(err, "capturing a graph of %d kernels", len(kernels))
	}
	return &graph{gpu: s.gpu, handle: result.value}, nil
}

func (g *graph) Launch(on device.Stream) error {
	s, ok := on.(*stream)
	if !ok || s.gpu != g.gpu {
		return errors.New("the graph is another device's than the stream")
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.handle == 0 {
		return errors.Wrap(device.ErrClosed, "the graph is closed")
	}
	return s.call(func() C.CUresult { return C.sluice_graph_launch(g.gpu.handle, s.handle, g.handle) })
}

func (g *graph) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	handle := g.handle
	g.handle = 0
	if handle == 0 || errors.Is(g.gpu.state.Err(), device.ErrClosed) { // the context may be gone
		return nil
	}
	return released(g.gpu.check(C.sluice_graph_destroy(g.gpu.handle, handle)))
}
