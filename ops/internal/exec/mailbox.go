package exec

import (
	"sync/atomic"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// A mailbox is the pinned memory through which a plan's passes hand experts to the CPU, one pass at a
// time. It is zero if the CPU takes none.
type mailbox struct {
	x, results device.Pinned
	flags      device.Pinned // whether the host was late; and for each pass, whether it is done
}

func (m *mailbox) share(pass int, split, used device.Ptr) kernel.HostShare {
	return kernel.HostShare{
		Split: split, Used: used, X: m.x.Ptr, Out: m.results.Ptr, Late: m.flags.Ptr, Done: m.flags.Ptr.Add(4 * (1 + pass)),
	}
}

func (m *mailbox) clear() { clear(m.flags.Bytes) }

// release lets a pass go on with the results.
func (m *mailbox) release(pass int) { atomic.StoreInt32(&Values[int32](m.flags.Bytes)[1+pass], 1) }

// releaseAll spares a step that has failed the wait for results that will never come.
func (m *mailbox) releaseAll() {
	for pass := range len(m.flags.Bytes)/4 - 1 {
		m.release(pass)
	}
}

// late reports whether a pass gave up waiting, so that the step's results are void.
func (m *mailbox) late() bool {
	return len(m.flags.Bytes) > 0 && atomic.LoadInt32(&Values[int32](m.flags.Bytes)[0]) != 0
}
