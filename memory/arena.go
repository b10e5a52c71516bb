package memory

import (
	"cmp"
	"log/slog"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// A DeviceArena is one device allocation cut into expert slots, with all that feeds them: a [Ring],
// a host tier and their readers. Its [ExpertCache] decides what the slots hold. It is on no Ledger.
type DeviceArena struct {
	dev          device.Device
	mem          device.Pinned // Bytes is nil unless the device is integrated
	bytes, slots int
	cache        *ExpertCache
	ownStream    device.Stream // the copy stream, unless it is the caller's
	free         func() error
}

// An ArenaOption configures [NewDeviceArena].
type ArenaOption func(*arenaConfig)

type arenaConfig struct {
	policy    func() Policy
	hostBytes int
	direct    bool
	stream    device.Stream
	log       *slog.Logger
	pinPiece  int // how much of the host tier is pinned at a time
	tuning    readTuning
}

// WithPolicy sets how victims are chosen: [LongestWait] by default, [LRU], or the caller's own.
func WithPolicy(newPolicy func() Policy) ArenaOption {
	return func(c *arenaConfig) { c.policy = newPolicy }
}

// WithHostTier lets the cache pin up to so many bytes of host memory, from which a miss is one copy
// away. If all the experts fit, their files are pinned in place, in whole pages and with gaps of up
// to 1/256 more. Any part that has no extent, or every part if the device refuses to pin files, is read
// once and kept. If they do not fit, the memory is a second cache. An integrated device, or an arena that
// holds every expert, needs none.
func WithHostTier(bytes int) ArenaOption { return func(c *arenaConfig) { c.hostBytes = bytes } }

// WithDirectIO reads extents with O_DIRECT, past the page cache, wherever the system allows it.
func WithDirectIO() ArenaOption { return func(c *arenaConfig) { c.direct = true } }

// WithCopyStream sets the stream on which experts travel, in place of a new one. It stays the
// caller's, and must outlive the arena.
func WithCopyStream(s device.Stream) ArenaOption { return func(c *arenaConfig) { c.stream = s } }

// WithLogger sets where fallbacks are reported, in place of [slog.Default].
func WithLogger(log *slog.Logger) ArenaOption { return func(c *arenaConfig) { c.log = log } }

// NewDeviceArena allocates slots for the layers' experts, in at most the given bytes: one slot if
// that is less, and never more slots than experts. The arena starts empty; see [ExpertCache.Fill].
//
// ringSlots is how many experts can be staged at once, rounded up to an even count of at least 2,
// so that half can fill while half drains. Eight keep a fast link busy.
func NewDeviceArena(dev device.Device, bytes int, layers []Layer, ringSlots int, opts ...ArenaOption) (*DeviceArena, *ExpertCache, error) {
	if dev == nil {
		return nil, nil, errors.New("an arena needs a device")
	}
	cfg := arenaConfig{pinPiece: pinPiece, tuning: tuneReads(dev.Info())}
	for _, opt := range opts {
		opt(&cfg)
	}
	if err := cfg.complete(bytes, layers); err != nil {
		return nil, nil, err
	}
	plans := planArena(bytes, layers)
	a := &DeviceArena{dev: dev, cache: newExpertCache(plans, layers, &cfg)}
	a.bytes, a.slots = planTotals(plans)
	a.free = sync.OnceValue(a.release)
	if err := a.allocate(plans, ringSlots, &cfg); err != nil {
		_ = a.Free() // the first failure is the one to report
		return nil, nil, err
	}
	return a, a.cache, nil
}

func (cfg *arenaConfig) complete(bytes int, layers []Layer) error {
	if bytes < 0 || cfg.hostBytes < 0 {
		return errors.Errorf("budgets cannot be negative: %d bytes of arena, %d of host tier", bytes, cfg.hostBytes)
	}
	for i, l := range layers {
		if l.Experts > 0 && l.Source == nil {
			return errors.Errorf("layer %d has %d experts and no source", i, l.Experts)
		}
	}
	if cfg.policy == nil {
		cfg.policy = LongestWait
	}
	if cfg.log == nil {
		cfg.log = slog.Default()
	}
	return checkLayers(layers)
}

func (a *DeviceArena) allocate(plans []classPlan, ringSlots int, cfg *arenaConfig) (err error) {
	c, integrated := a.cache, a.dev.Info().Integrated
	if integrated {
		a.mem, err = a.dev.AllocPinned(a.bytes)
	} else {
		a.mem.Ptr, err = a.dev.Alloc(a.bytes)
	}
	if err != nil {
		return errors.Wrapf(err, "allocating an arena of %d slots in %d bytes", a.slots, a.bytes)
	}
	rest, resident := a.mem, true
	for i, p := range plans {
		c.table.classes[i].addSlots(rest.Ptr, rest.Bytes, p.slots, p.size)
		rest.Ptr = rest.Ptr.Add(p.slots * p.size)
		if integrated {
			rest.Bytes = rest.Bytes[p.slots*p.size:]
		}
		resident = resident && p.slots == p.experts
	}
	if integrated {
		return nil
	}

	if cfg.stream == nil {
		if a.ownStream, err = a.dev.NewStream(device.Normal); err != nil {
			return errors.Wrap(err, "making the copy stream")
		}
	}
	c.copies = &streamClock{stream: cmp.Or(cfg.stream, a.ownStream)}
	if c.ring, err = newRing(a.dev, c.copies, ringSlots, plans[0].size, cfg); err != nil {
		return err
	}
	if !resident && cfg.hostBytes > 0 {
		c.host.plan(a.dev, cfg)
	}
	return nil
}

// Dev returns the address of the arena's first byte.
func (a *DeviceArena) Dev() device.Ptr { return a.mem.Ptr }

// Bytes returns the size of the arena.
func (a *DeviceArena) Bytes() int { return a.bytes }

// Slots returns how many experts the arena can hold.
func (a *DeviceArena) Slots() int { return a.slots }

// Ring returns the arena's staging memory, or nil on an integrated device, which needs none.
func (a *DeviceArena) Ring() *Ring { return a.cache.ring }

// Free refuses new requests, waits until every lease is released and the work that uses the arena
// is done, and releases everything. Later calls return what the first did.
func (a *DeviceArena) Free() error { return a.free() }

func (a *DeviceArena) release() error {
	err := a.cache.close()
	if a.ownStream != nil {
		err = cmp.Or(err, a.ownStream.Close())
	}
	switch {
	case a.mem.Bytes != nil:
		err = cmp.Or(err, a.dev.FreePinned(a.mem))
	case a.mem.Ptr != 0:
		err = cmp.Or(err, a.dev.Free(a.mem.Ptr))
	}
	return errors.Wrap(err, "freeing the arena")
}
