package contract

import (
	"fmt"
	"sync/atomic"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

var errDeviceClosed = errors.WithMessage(device.ErrClosed, "device")

// State remembers whether a device has been poisoned or closed. The zero State is usable.
type State struct {
	poison atomic.Pointer[error]
	closed atomic.Bool
}

// Err returns why the device takes no more work, or nil.
func (s *State) Err() error {
	if s.closed.Load() {
		return errDeviceClosed
	}
	if err := s.poison.Load(); err != nil {
		return *err
	}
	return nil
}

// Poison marks the device as lost, and returns the error that says so. The first cause stays,
// because later ones are only its consequences.
func (s *State) Poison(cause error) error {
	err := cause
	if !errors.Is(cause, device.ErrContextPoisoned) {
		err = fmt.Errorf("%w: %w", device.ErrContextPoisoned, cause)
	}
	s.poison.CompareAndSwap(nil, &err)
	return *s.poison.Load()
}

// Close marks the device as closed, and reports whether it was open until now.
func (s *State) Close() bool { return !s.closed.Swap(true) }
