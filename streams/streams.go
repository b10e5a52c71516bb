// Package streams decides which stream a piece of work runs on.
//
// There are three strategies. A [PooledAllocator] spreads work over a fixed set of streams, and
// suits most programs. [NewPerOwner] keeps owners from queueing behind each other. [NewSingle]
// puts everything in one order, which makes a profile easy to read.
package streams

import (
	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// An Allocator lends out the streams of one device. It is safe for concurrent use.
type Allocator interface {
	// Acquire returns a stream that fits the hints. It never waits for a Release, so others may
	// hold the same stream. The stream stays open until the allocator is closed.
	Acquire(Hints) (device.Stream, error)
	// Release ends one Acquire. Work that is queued on the stream goes on.
	Release(device.Stream)
	// Device returns the device that the streams belong to.
	Device() device.Device
	// Close waits for the streams that the allocator made, and closes them.
	Close() error
}

// Workload is the kind of work that a stream is wanted for.
type Workload int

// The kinds of work.
const (
	Short    Workload = iota // brief and urgent, such as decoding a token
	Long                     // such as reading a prompt
	Transfer                 // copies, which should overlap with kernels
)

// Hints describe the work that a stream is wanted for.
type Hints struct {
	Priority device.Priority
	Workload Workload
	// Owner tells callers apart, for [NewPerOwner].
	Owner uint64
}

func (h Hints) validate() error {
	if h.Workload < Short || h.Workload > Transfer || h.Priority < device.Normal || h.Priority > device.High {
		return errors.Errorf("unknown workload or priority in hints %+v", h)
	}
	return nil
}

var errClosed = errors.WithMessage(device.ErrClosed, "stream allocator")

// A loan is a stream and how it is being used.
type loan struct {
	stream  device.Stream
	holders int
	lastAt  uint64 // the number of the latest Acquire that returned it
}

type loans []*loan

func (ls loans) release(s device.Stream) {
	for _, l := range ls {
		if l.stream == s && l.holders > 0 {
			l.holders--
		}
	}
}

// close closes every stream and returns the first failure, as all would report one poisoning.
func (ls loans) close() (first error) {
	for _, l := range ls {
		if err := l.stream.Close(); first == nil {
			first = err
		}
	}
	return first
}
