//go:build gpu

package cuda

// #include "driver.h"
import "C"

import (
	"math"
	"slices"
	"sync"
	"unsafe"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

// paramSlack follows the last parameter, because the driver reads as many bytes as the entry point
// declares, whatever the length of Params. It is the most that an entry point can declare.
const paramSlack = 32 << 10

type entry struct {
	module *device.Module
	name   string
}

// A launcher lays out a list of kernels for one cgo call. Each stream has its own, so streams
// share no lock and allocate nothing once they have seen their kernels.
type launcher struct {
	mu        sync.Mutex
	functions map[entry]function
	list      []C.launch
	params    []byte
}

func (s *stream) Launch(kernels ...device.Kernel) error {
	if err := contract.Kernels(device.CUDA, kernels); err != nil {
		return err
	}
	s.life.RLock()
	defer s.life.RUnlock()
	if err := s.usable(); err != nil || len(kernels) == 0 {
		return err
	}
	l := &s.launcher
	l.mu.Lock()
	defer l.mu.Unlock()
	params, err := l.layOut(s.gpu, kernels)
	if err != nil {
		return err
	}
	result := C.sluice_launch(s.gpu.handle, s.handle, &l.list[0], C.int(len(l.list)), params)
	if err := s.gpu.check(result.status); err != nil {
		return launchError(err, &kernels[result.value])
	}
	return nil
}

// layOut fills the list, and returns the buffer of its parameters. The caller holds mu.
func (l *launcher) layOut(g *gpu, kernels []device.Kernel) (*C.char, error) {
	l.list, l.params = l.list[:0], l.params[:0]
	for i := range kernels {
		if err := l.add(g, &kernels[i]); err != nil {
			return nil, launchError(err, &kernels[i])
		}
	}
	l.params = slices.Grow(l.params, paramSlack)
	return (*C.char)(unsafe.Pointer(unsafe.SliceData(l.params))), nil
}

func (l *launcher) add(g *gpu, k *device.Kernel) (err error) {
	f, ok := l.functions[entry{k.Module, k.Name}]
	if !ok || k.Shared > f.shared {
		if f, err = g.function(k); err != nil {
			return err
		}
		l.functions[entry{k.Module, k.Name}] = f
	}
	launch := C.launch{function: f.handle, shared: C.uint(k.Shared), params: C.uint(len(l.params))}
	for i := range 3 {
		if min(k.Grid[i], k.Block[i], k.Shared) < 0 || max(k.Grid[i], k.Block[i]) > math.MaxInt32 {
			return errors.New("a size is out of range")
		}
		launch.grid[i], launch.block[i] = C.uint(max(k.Grid[i], 1)), C.uint(max(k.Block[i], 1))
	}
	if k.Overlap && g.info.Capability >= overlapCapability {
		launch.overlap = 1
	}
	l.list = append(l.list, launch)
	l.params = append(l.params, k.Params...)
	l.params = append(l.params, make([]byte, -len(l.params)&15)...)
	return nil
}

func launchError(err error, k *device.Kernel) error {
	if errors.Is(err, device.ErrContextPoisoned) {
		return err // earlier work is to blame, not k
	}
	return errors.Wrapf(err, "launching kernel %q with grid %v, block %v and %d shared bytes", k.Name, k.Grid, k.Block, k.Shared)
}
