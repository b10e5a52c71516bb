package device

import "github.com/pkg/errors"

// Devices wrap these errors, to be matched with errors.Is.
var (
	// ErrOutOfMemory means that an allocation, or pinning, was refused.
	ErrOutOfMemory = errors.New("out of memory")
	// ErrContextPoisoned means that the device is lost to this process, which has to restart.
	ErrContextPoisoned = errors.New("device context is poisoned")
	// ErrClosed means that something was used after its Close.
	ErrClosed = errors.New("use after close")
)
