package memory

import (
	"cmp"
	"math/bits"
	"slices"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// ErrWorkspaceBusy means that [WorkspacePool.WithBucket] found every buffer that could serve in use.
var ErrWorkspaceBusy = errors.New("every workspace of the bucket is in use")

var errWorkspacePoolClosed = errors.WithMessage(device.ErrClosed, "workspace pool")

// A WorkspacePool lends scratch memory, in power-of-two buckets, to work on one stream. Since a
// stream runs its work in order, a buffer can be lent again as soon as the work that uses it has
// been queued. The pool is safe for concurrent use, and never waits for a borrower.
type WorkspacePool struct {
	stream  device.Stream
	ledger  *Ledger
	budget  *Ledger // counts this pool alone
	reclaim func() error

	mu      sync.Mutex
	closed  bool
	buckets [bits.UintSize]workspaceBucket // by order
	stats   WorkspaceStats
}

// A workspaceBucket exists while it has a buffer.
type workspaceBucket struct{ all, idle []*workspaceBuffer }

type workspaceBuffer struct {
	pool  *WorkspacePool
	ptr   device.Ptr
	order int    // it has 1<<order bytes
	turn  uint64 // counts its returns, so that a second Put of one loan is told from the first
}

// workspaceOrder returns the order of the least bucket that holds n > 0 bytes.
func workspaceOrder(n int) int { return bits.Len(uint(n - 1)) }

// A Workspace is a buffer on loan. The zero Workspace is the loan of no bytes.
type Workspace struct {
	buf  *workspaceBuffer
	turn uint64
}

// Ptr returns the buffer's address. Its contents are undefined.
func (w Workspace) Ptr() device.Ptr {
	if w.buf == nil {
		return 0
	}
	return w.buf.ptr
}

// WorkspaceStats describes a [WorkspacePool].
type WorkspaceStats struct {
	HeldBytes    int `json:"held_bytes"`
	PeakBytes    int `json:"peak_bytes"`
	LentBytes    int `json:"lent_bytes"`
	Buffers      int `json:"buffers"`
	Loans        int `json:"loans"`         // since the pool was made
	DeviceAllocs int `json:"device_allocs"` // likewise
}

// A WorkspaceOption configures a [WorkspacePool].
type WorkspaceOption func(*WorkspacePool)

// WorkspaceLedger puts the pool's memory on a ledger.
func WorkspaceLedger(l *Ledger) WorkspaceOption {
	return func(p *WorkspacePool) { p.ledger = cmp.Or(l, p.ledger) }
}

// WorkspaceBudget caps the bytes that the pool holds. Zero is no cap.
func WorkspaceBudget(bytes int) WorkspaceOption {
	return func(p *WorkspacePool) { p.budget = NewLedger(bytes) }
}

// WorkspaceReclaim names a function that gives back memory held elsewhere, by [Heap.Trim] say.
// The pool calls it, with no lock held, before it retries an allocation that was refused.
func WorkspaceReclaim(reclaim func() error) WorkspaceOption {
	return func(p *WorkspacePool) { p.reclaim = reclaim }
}

// NewWorkspacePool returns an empty pool for work on s. The stream remains the caller's.
func NewWorkspacePool(s device.Stream, opts ...WorkspaceOption) *WorkspacePool {
	p := &WorkspacePool{stream: s, ledger: NewLedger(0), budget: NewLedger(0)}
	for _, opt := range opts {
		opt(p)
	}
	return p
}

// Get borrows a buffer from the bucket for n bytes, allocating one if none is idle. If that is
// refused it trims the pool and tries once more, and then returns an [*OutOfMemoryError].
func (p *WorkspacePool) Get(n int) (Workspace, error) {
	if err := p.ledger.checkRequest(p.stream.Device(), n); err != nil || n == 0 {
		return Workspace{}, err
	}
	w, err := p.get(workspaceOrder(n))
	if !errors.Is(err, device.ErrOutOfMemory) {
		return w, err
	}
	if _, err := p.Trim(); err != nil {
		return Workspace{}, err
	}
	if p.reclaim != nil {
		if err := p.reclaim(); err != nil {
			return Workspace{}, errors.WithMessagef(err, "reclaiming memory for a workspace of %d bytes", n)
		}
	}
	if w, err = p.get(workspaceOrder(n)); errors.Is(err, device.ErrOutOfMemory) {
		refusal := p.ledger.refusal(p.stream.Device(), 1<<workspaceOrder(n))
		refusal.Free = p.budget.allows(refusal.Free)
		return Workspace{}, refusal
	}
	return w, err
}

func (p *WorkspacePool) get(order int) (Workspace, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return Workspace{}, errWorkspacePoolClosed
	}
	if len(p.buckets[order].idle) == 0 {
		if err := p.addBuffer(order); err != nil {
			return Workspace{}, errors.Wrapf(err, "allocating a workspace of %d bytes", 1<<order)
		}
	}
	return p.lend(order), nil
}

func (p *WorkspacePool) addBuffer(order int) error {
	buf, size := &workspaceBuffer{pool: p, order: order}, 1<<order
	err := p.budget.charge(size, func() error {
		return p.ledger.charge(size, func() (err error) {
			buf.ptr, err = p.stream.Device().Alloc(size)
			return err
		})
	})
	if err != nil {
		return err
	}
	b := &p.buckets[order]
	b.all, b.idle = append(b.all, buf), append(b.idle, buf)
	p.stats.Buffers++
	p.stats.DeviceAllocs++
	return nil
}

func (p *WorkspacePool) lend(order int) Workspace {
	b := &p.buckets[order]
	buf := b.idle[len(b.idle)-1]
	b.idle = b.idle[:len(b.idle)-1]
	p.stats.Loans++
	p.stats.LentBytes += 1 << order
	return Workspace{buf, buf.turn}
}

// Put ends a loan. The work that uses the buffer must have been queued on the pool's stream, but
// need not have run. Put ignores a loan that has ended, and one of another pool.
func (p *WorkspacePool) Put(w Workspace) {
	if w.buf == nil || w.buf.pool != p {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || w.turn != w.buf.turn {
		return
	}
	w.buf.turn++
	b := &p.buckets[w.buf.order]
	b.idle = append(b.idle, w.buf)
	p.stats.LentBytes -= 1 << w.buf.order
}

// Ensure makes the bucket for n bytes, with an idle buffer in it, and returns the bucket's size.
// Zero bytes need no bucket, and give 0.
func (p *WorkspacePool) Ensure(n int) (int, error) {
	w, err := p.Get(n)
	if err != nil || n == 0 {
		return 0, err
	}
	p.Put(w)
	return 1 << workspaceOrder(n), nil
}

// WithBucket reports whether the bucket for n bytes exists, and if so lends f a buffer to queue
// work on. It never allocates: when the bucket's buffers are all in use it takes a larger one,
// and failing that returns [ErrWorkspaceBusy]. For zero bytes, f gets the zero address.
func (p *WorkspacePool) WithBucket(n int, f func(device.Ptr) error) (bool, error) {
	w, exists, err := p.getIdle(n)
	if !exists || err != nil {
		return exists, err
	}
	defer p.Put(w)
	return true, f(w.Ptr())
}

func (p *WorkspacePool) getIdle(n int) (w Workspace, exists bool, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed:
		return w, false, errWorkspacePoolClosed
	case n < 0:
		return w, false, errors.Errorf("no bucket has a negative size, %d bytes", n)
	case n == 0:
		return w, true, nil
	case len(p.buckets[workspaceOrder(n)].all) == 0:
		return w, false, nil
	}
	for order := workspaceOrder(n); order < len(p.buckets); order++ {
		if len(p.buckets[order].idle) > 0 {
			return p.lend(order), true, nil
		}
	}
	return w, true, errors.Wrapf(ErrWorkspaceBusy, "%d bytes", n)
}

// Trim waits for the stream, releases the idle buffers, and returns how many bytes they had.
func (p *WorkspacePool) Trim() (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.trim()
}

func (p *WorkspacePool) trim() (freed int, err error) {
	if p.budget.Held() == p.stats.LentBytes {
		return 0, nil
	}
	if err := p.stream.Sync(); !workHasEnded(err) {
		return 0, errors.Wrap(err, "waiting to release workspaces")
	}
	for order := range p.buckets {
		b, size := &p.buckets[order], 1<<order
		for len(b.idle) > 0 {
			buf := b.idle[len(b.idle)-1]
			if err := p.stream.Device().Free(buf.ptr); err != nil {
				return freed, errors.Wrapf(err, "releasing a workspace of %d bytes", size)
			}
			b.idle = b.idle[:len(b.idle)-1]
			b.all = slices.DeleteFunc(b.all, func(x *workspaceBuffer) bool { return x == buf })
			p.budget.refund(size)
			p.ledger.refund(size)
			p.stats.Buffers--
			freed += size
		}
	}
	return freed, nil
}

// Stats returns the pool's present figures.
func (p *WorkspacePool) Stats() WorkspaceStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	stats := p.stats
	stats.HeldBytes, stats.PeakBytes = p.budget.Held(), p.budget.Peak()
	return stats
}

// Close waits for the stream and releases every buffer, on loan or not. If it fails, calling it
// again releases what is left.
func (p *WorkspacePool) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed, p.stats.LentBytes = true, 0
	for order := range p.buckets {
		p.buckets[order].idle = slices.Clone(p.buckets[order].all)
	}
	return insist(func() error {
		_, err := p.trim()
		return err
	})
}
