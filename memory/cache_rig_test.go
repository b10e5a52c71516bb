package memory

import (
	"bytes"
	"cmp"
	"context"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
)

// expertFile is a model whose experts lie in a file as in a GGUF: each part of a layer for all its
// experts together, at offsets that respect no page.
type expertFile struct {
	file     *os.File
	data     []byte
	sizes    [][]int // by layer and part
	starts   [][]int
	experts  int
	versions [][]atomic.Uint64

	reads  atomic.Int64
	onRead atomic.Pointer[func(k ExpertKey, dst []byte) error] // runs before each read
}

var (
	smallExpert = []int{3000, 0, 5001, 40}
	largeExpert = []int{3000, 0, 9001, 40}
)

func newExpertFile(t testing.TB, experts int, sizes ...[]int) *expertFile {
	m := &expertFile{sizes: sizes, experts: experts}
	end := 0
	for _, parts := range sizes {
		var starts []int
		end += 9000 // what lies between layers
		for _, size := range parts {
			starts, end = append(starts, end), end+experts*size
		}
		m.starts, m.versions = append(m.starts, starts), append(m.versions, make([]atomic.Uint64, experts))
	}
	m.data = make([]byte, end)
	_, err := rand.NewChaCha8([32]byte{}).Read(m.data)
	path := filepath.Join(t.TempDir(), "experts")
	succeed(t, cmp.Or(err, os.WriteFile(path, m.data, 0o600)))
	m.file, err = os.Open(path)
	succeed(t, err)
	t.Cleanup(func() { m.file.Close() })
	return m
}

func (m *expertFile) offset(k ExpertKey, part int) int {
	return m.starts[k.Layer][part] + k.Expert*m.sizes[k.Layer][part]
}

// restamp turns the file's bytes into those of a version of the expert.
func restamp(b []byte, version uint64) {
	for i := 0; version > 0 && i < len(b); i++ {
		b[i] += byte(version)
	}
}

type expertFileLayer struct {
	*expertFile
	layer int
}

func (l expertFileLayer) ReadPart(expert, part, offset int, dst []byte) error {
	k := ExpertKey{l.layer, expert}
	l.reads.Add(1)
	if hook := l.onRead.Load(); hook != nil {
		if err := (*hook)(k, dst); err != nil {
			return err
		}
	}
	_, err := l.file.ReadAt(dst, int64(l.offset(k, part)+offset))
	restamp(dst, l.versions[k.Layer][expert].Load())
	return err
}

func (m *expertFile) hook(f func(k ExpertKey, dst []byte) error) { m.onRead.Store(&f) }

func (m *expertFile) layers() []Layer {
	var layers []Layer
	for i, sizes := range m.sizes {
		layers = append(layers, Layer{
			Experts: m.experts, Slot: NewSlotLayout(sizes...), Source: expertFileLayer{m, i},
			Extent: func(e, part int) (*os.File, int64) { return m.file, int64(m.offset(ExpertKey{i, e}, part)) },
		})
	}
	return layers
}

func (m *expertFile) versionedLayers() []Layer {
	layers := m.layers()
	for i := range layers {
		layers[i].Version = func(e int) uint64 { return m.versions[i][e].Load() }
	}
	return layers
}

// convertedLayers are in a file, but have no part as it lies there.
func (m *expertFile) convertedLayers() []Layer {
	layers := m.layers()
	for i := range layers {
		layers[i].Extent = func(int, int) (*os.File, int64) { return nil, 0 }
	}
	return layers
}

// slots returns the budget for so many of the largest experts.
func (m *expertFile) slots(n int) (bytes int) {
	for _, sizes := range m.sizes {
		bytes = max(bytes, n*NewSlotLayout(sizes...).Size())
	}
	return bytes
}

// miniature scales pieces and ranges down, so that small experts straddle and are cut up.
func miniature(c *arenaConfig) {
	c.pinPiece, c.tuning.rangeSize, c.tuning.leastPiece = 32<<10, 4096, 1024
}

// tiers returns the options for each way that a miss can come.
func (m *expertFile) tiers() map[string]ArenaOption {
	return map[string]ArenaOption{
		"ring": WithHostTier(0), "pinned-file": WithHostTier(1 << 30),
		"second-cache": WithHostTier(m.slots(m.experts * len(m.sizes) / 3)), "direct": WithDirectIO(),
	}
}

// eachTier runs a test on every standard device and with every tier that it can have.
func (m *expertFile) eachTier(t *testing.T, test func(t *testing.T, dev device.Device, tier ArenaOption)) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for name, tier := range m.tiers() {
			if !dev.Info().Integrated || name == "ring" || name == "direct" {
				t.Run(name, func(t *testing.T) { test(t, dev, tier) })
			}
		}
	})
}

func lateDiscrete(t testing.TB) *devicetest.Faulty {
	return devicetest.Watch(t, devicetest.Delay(devicetest.Discrete(host.New()), 7))
}

func succeed(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// openCache makes an arena that is freed when the test ends.
func openCache(t testing.TB, dev device.Device, bytes int, layers []Layer, opts ...ArenaOption) (*DeviceArena, *ExpertCache) {
	t.Helper()
	arena, cache, err := NewDeviceArena(dev, bytes, layers, 2, append([]ArenaOption{miniature}, opts...)...)
	succeed(t, err)
	t.Cleanup(func() {
		if err := arena.Free(); err != nil {
			t.Error(err)
		}
	})
	return arena, cache
}

// logLines counts the warnings that are logged.
func logLines() (ArenaOption, func() int) {
	var text bytes.Buffer
	return WithLogger(slog.New(slog.NewTextHandler(&text, nil))), func() int { return strings.Count(text.String(), "level=WARN") }
}

// A cacheUser runs steps as a model does. Its kernels are copies out of the slots, and it looks at
// them only now and then, so that it runs well ahead of the device.
type cacheUser struct {
	model  *expertFile
	cache  *ExpertCache
	stream device.Stream
	out    device.Pinned
	stride int
	seen   []seenExpert
	waves  int
}

type seenExpert struct {
	key     ExpertKey
	version uint64
}

var errWrongBytes = errors.New("wrong bytes")

func newCacheUser(t testing.TB, dev device.Device, m *expertFile, cache *ExpertCache) *cacheUser {
	u := &cacheUser{model: m, cache: cache, stride: m.slots(1)}
	var err error
	u.stream, err = dev.NewStream(device.Normal)
	succeed(t, err)
	u.out, err = dev.AllocPinned(64 * u.stride)
	succeed(t, err)
	t.Cleanup(func() {
		_ = u.stream.Close() // fails on a poisoned device
		succeed(t, dev.FreePinned(u.out))
	})
	return u
}

func (u *cacheUser) step(ctx context.Context, layer int, bulk bool, experts ...int) error {
	r := Request{Layer: layer, Experts: slices.Clone(experts), Bulk: bulk}
	for ; len(r.Experts) > 0; r.Wave++ {
		if len(u.seen)+len(r.Experts) > 64 {
			if err := u.verify(); err != nil {
				return err
			}
		}
		lease, err := u.cache.Acquire(ctx, r)
		if err != nil {
			return err
		}
		u.waves++
		if err = u.read(layer, lease.Hits()); err == nil {
			if err = lease.Await(ctx, u.stream); err == nil {
				err = u.read(layer, lease.Misses())
			}
		}
		before := len(r.Experts)
		for _, p := range slices.Concat(lease.Hits(), lease.Misses()) {
			r.Experts = slices.DeleteFunc(r.Experts, func(e int) bool { return e == p.Expert })
		}
		if n := len(lease.Hits()) + len(lease.Misses()); n == 0 || n != before-len(r.Experts) {
			err = errors.Wrapf(errWrongBytes, "a lease of %v and %v", lease.Hits(), lease.Misses())
		}
		if err := cmp.Or(err, lease.Release(u.stream)); err != nil {
			return err
		}
	}
	return nil
}

func (u *cacheUser) read(layer int, placed []Placed) error {
	for _, p := range placed {
		if p.Addr%device.Alignment != 0 {
			return errors.Wrapf(errWrongBytes, "a slot at %#x", p.Addr)
		}
		if err := u.stream.Copy(u.out.Ptr.Add(len(u.seen)*u.stride), p.Addr, u.cache.layers[layer].Slot.Size()); err != nil {
			return err
		}
		u.seen = append(u.seen, seenExpert{ExpertKey{layer, p.Expert}, u.model.versions[layer][p.Expert].Load()})
	}
	return nil
}

// verify waits for the kernels, and checks what each of them saw.
func (u *cacheUser) verify() error {
	if err := u.stream.Sync(); err != nil {
		return err
	}
	for i, seen := range u.seen {
		for part, size := range u.model.sizes[seen.key.Layer] {
			want := slices.Clone(u.model.data[u.model.offset(seen.key, part):][:size])
			restamp(want, seen.version)
			if !bytes.Equal(u.out.Bytes[i*u.stride+u.cache.layers[seen.key.Layer].Slot.Offset(part):][:size], want) {
				return errors.Wrapf(errWrongBytes, "part %d of %+v", part, seen)
			}
		}
	}
	u.seen = u.seen[:0]
	return nil
}

// wander runs random steps, some of them a prompt's.
func (u *cacheUser) wander(ctx context.Context, seed uint64, steps int) error {
	random := rand.New(rand.NewPCG(seed, 0))
	for i := range steps {
		layer, bulk, k := i%len(u.model.sizes), random.IntN(5) == 0, 3
		if bulk {
			k = u.model.experts - 1
		}
		if err := u.step(ctx, layer, bulk, random.Perm(u.model.experts)[:k]...); err != nil {
			return err
		}
		if bulk {
			u.cache.Prefetch((layer + 1) % len(u.model.sizes))
		}
	}
	return u.verify()
}

// sweep reads every expert, those that the cache holds first, before anything can evict them.
func (u *cacheUser) sweep(ctx context.Context) error {
	for _, k := range heldKeys(u.cache) {
		if err := u.step(ctx, k.Layer, false, k.Expert); err != nil {
			return err
		}
	}
	for layer := range u.model.sizes {
		if err := u.step(ctx, layer, false, firstExperts(u.model.experts)...); err != nil {
			return err
		}
	}
	return u.verify()
}

func heldKeys(c *ExpertCache) (keys []ExpertKey) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, slots := range c.table.slotOf {
		for _, s := range slots {
			if s != nil {
				keys = append(keys, s.key)
			}
		}
	}
	return keys
}
