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

type event struct {
	gpu *gpu

	life   sync.RWMutex // read-locked while the driver has the handle
	handle C.handle     // zero once closed
}

func (g *gpu) NewEvent() (device.Event, error) {
	if err := g.state.Err(); err != nil {
		return nil, err
	}
	result := C.sluice_event_create(g.handle)
	if err := g.check(result.status); err != nil {
		return nil, errors.Wrap(err, "creating an event")
	}
	return &event{gpu: g, handle: result.value}, nil
}

// usable needs life.
func (e *event) usable() error {
	if e.handle == 0 {
		return contract.ErrEventClosed
	}
	return e.gpu.state.Err()
}

func (e *event) Done() (bool, error) {
	e.life.RLock()
	defer e.life.RUnlock()
	if err := e.usable(); err != nil {
		return false, err
	}
	result := C.sluice_event_query(e.gpu.handle, e.handle)
	if result == C.CUDA_ERROR_NOT_READY {
		return false, nil
	}
	return result == C.CUDA_SUCCESS, e.gpu.check(result)
}

func (e *event) Sync() error {
	e.life.RLock()
	defer e.life.RUnlock()
	if err := e.usable(); err != nil {
		return err
	}
	return e.gpu.check(C.sluice_event_sync(e.gpu.handle, e.handle))
}

func (e *event) Close() error {
	e.life.Lock()
	defer e.life.Unlock()
	handle := e.handle
	e.handle = 0
	if handle == 0 || errors.Is(e.gpu.state.Err(), device.ErrClosed) { // the context may be gone
		return nil
	}
	return released(e.gpu.check(C.sluice_event_destroy(e.gpu.handle, handle)))
}
