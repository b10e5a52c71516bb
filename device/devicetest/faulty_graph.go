package devicetest

import (
	"cmp"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

type faultyGraph struct {
	inner   device.Graph
	kernels []device.Kernel
	dev     *Faulty
}

// Capture implements [device.Capturer].
func (s *faultyStream) Capture(kernels []device.Kernel) (device.Graph, error) {
	call, err := s.dev.call("Capture")
	if err != nil {
		return nil, err
	}
	inner, err := device.Capture(s.Stream, kernels)
	if err != nil {
		return nil, err
	}
	g := &faultyGraph{inner, kernels, s.dev}
	s.dev.mu.Lock()
	defer s.dev.mu.Unlock()
	s.dev.graphs[g] = call
	return g, nil
}

func (g *faultyGraph) Launch(on device.Stream) error {
	s, ok := on.(*faultyStream)
	if !ok || s.dev != g.dev {
		return errors.New("the graph is another device's than the stream")
	}
	if _, err := g.dev.call("Graph.Launch"); err != nil {
		return cmp.Or(s.launchHalf(g.kernels, err), err)
	}
	return g.inner.Launch(s.Stream)
}

func (g *faultyGraph) Close() error {
	g.dev.quiesce()
	g.dev.mu.Lock()
	delete(g.dev.graphs, g)
	g.dev.mu.Unlock()
	return g.inner.Close()
}
