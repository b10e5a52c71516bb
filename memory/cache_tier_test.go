package memory

import (
	"os"
	"strings"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

func TestAPinnedFileServesEveryMissOnTheCallersStreamWithoutARead(t *testing.T) {
	m, dev := newExpertFile(t, 16, smallExpert, largeExpert), lateDiscrete(t)
	copies, err := dev.NewStream(device.Normal)
	succeed(t, err)
	t.Cleanup(func() { succeed(t, copies.Close()) })
	arena, cache := openCache(t, dev, m.slots(3), m.layers(), WithHostTier(16*(8041+12041)), WithCopyStream(copies))
	succeed(t, newCacheUser(t, dev, m, cache).sweep(t.Context()))
	s := cache.Stats()
	if m.reads.Load() != 0 || s.Host.Hits != 32 || s.Host.Bytes != s.BytesLoaded || dev.Live().Streams != 2 {
		t.Errorf("%d reads and %d streams: %+v", m.reads.Load(), dev.Live().Streams, s)
	}
	if pinned := s.PinnedBytes - arena.Ring().Bytes(); pinned > s.BytesLoaded+4*os.Getpagesize() {
		t.Errorf("%d bytes are pinned for %d of experts", pinned, s.BytesLoaded)
	}
}

// noRegister is a GPU that can allocate pinned memory, but cannot pin a file in place.
type noRegister struct{ device.Device }

func (noRegister) Register([]byte) (device.Pinned, error) {
	return device.Pinned{}, device.ErrOutOfMemory
}

func TestADeviceThatCannotPinFilesGetsACopyOfThem(t *testing.T) {
	m := newExpertFile(t, 16, smallExpert, largeExpert)
	mixed := m.layers()
	mixed[1].Extent = nil
	for _, layers := range [][]Layer{m.layers(), mixed} {
		dev := lateDiscrete(t)
		logger, warnings := logLines()
		_, cache := openCache(t, noRegister{dev}, m.slots(3), layers, WithHostTier(m.slots(32)), logger)
		u := newCacheUser(t, dev, m, cache)
		succeed(t, u.sweep(t.Context()))
		reads := m.reads.Load()
		succeed(t, u.sweep(t.Context()))
		if s := cache.Stats(); m.reads.Load() != reads || s.Host.Hits == 0 || warnings() != 0 {
			t.Errorf("%d reads once warm, and %d warnings: %+v", m.reads.Load()-reads, warnings(), s)
		}
		if allInFiles := layers[1].Extent != nil; cache.host.whole != allInFiles {
			t.Errorf("with all layers in files %t, decoding needs no host: %t", allInFiles, cache.host.whole)
		}
	}
}

func TestPartsAndLayersWithoutExtentsAreReadBesideAPinnedFile(t *testing.T) {
	m, dev := newExpertFile(t, 8, smallExpert, largeExpert), lateDiscrete(t)
	layers := m.layers()
	whole := layers[0].Extent
	layers[1].Extent = nil
	layers[0].Extent = func(expert, part int) (*os.File, int64) {
		if part == 3 {
			return nil, 0
		}
		return whole(expert, part)
	}
	_, cache := openCache(t, dev, m.slots(1), layers, WithHostTier(1<<30))
	u := newCacheUser(t, dev, m, cache)
	for range 2 {
		succeed(t, u.sweep(t.Context()))
	}
	if s := cache.Stats(); s.Source.Bytes != 8*12041 {
		t.Errorf("%+v", s)
	}
}

func TestConvertedPartsAreReadOnceAndThenServeEveryMiss(t *testing.T) {
	m, dev := newExpertFile(t, 16, smallExpert, largeExpert), lateDiscrete(t)
	arena, cache := openCache(t, dev, m.slots(3), m.convertedLayers(), WithHostTier(16*(8041+12041)))
	u := newCacheUser(t, dev, m, cache)
	for range 2 {
		succeed(t, u.sweep(t.Context()))
	}
	s := cache.Stats()
	if m.reads.Load() != 2*16*3 || s.Host.Bytes != s.BytesLoaded || s.PinnedBytes-arena.Ring().Bytes() > 16*(8041+12041+6*partAlignment) {
		t.Errorf("%d reads: %+v", m.reads.Load(), s)
	}
}

func TestAConvertedPartThatCannotBeReadIsAnErrorAndIsReadAgain(t *testing.T) {
	errDisk := errors.New("the disk failed")
	for name, fail := range map[string]func() error{"error": func() error { return errDisk }, "panic": func() error { panic(errDisk) }} {
		t.Run(name, func(t *testing.T) {
			m, dev := newExpertFile(t, 16, smallExpert, largeExpert), lateDiscrete(t)
			logger, warnings := logLines()
			arena, cache := openCache(t, dev, m.slots(3), m.convertedLayers(), wholeTier, logger)
			m.hook(func(k ExpertKey, _ []byte) error {
				if k == (ExpertKey{1, 7}) {
					return fail()
				}
				return nil
			})
			err := cache.Fill(t.Context(), nil)
			if pinned := cache.Stats().PinnedBytes; err == nil || !strings.Contains(err.Error(), errDisk.Error()) || pinned != arena.Ring().Bytes() || warnings() != 0 {
				t.Fatalf("%d bytes are pinned after %d warnings and %v", pinned, warnings(), err)
			}
			m.onRead.Store(nil)
			succeed(t, newCacheUser(t, dev, m, cache).sweep(t.Context()))
		})
	}
}

func TestTheSecondCacheStaysInItsBudgetAndFollowsTheTopic(t *testing.T) {
	m, dev := newExpertFile(t, 40, smallExpert), lateDiscrete(t)
	arena, cache := openCache(t, dev, m.slots(2), m.layers(), WithHostTier(m.slots(10)))
	u := newCacheUser(t, dev, m, cache)
	talk := func(topic, steps int) (reads int) {
		before := cache.Stats().Source.Hits
		for i := range steps {
			succeed(t, u.step(t.Context(), 0, false, 8*topic+i%8))
		}
		return cache.Stats().Source.Hits - before
	}
	for topic := range 4 {
		talk(topic, 200)
		succeed(t, u.step(t.Context(), 0, true, firstExperts(40)...))
		s := cache.Stats()
		if reads := talk(topic, 32); reads > 2 || s.PinnedBytes != arena.Ring().Bytes()+m.slots(10) || topic > 0 && s.Host.Evictions == 0 {
			t.Errorf("topic %d: %d reads once warm, %+v", topic, reads, s)
		}
	}
	succeed(t, u.verify())
}

// scaledLayer has two matrices in each expert, and a few scales for each, which are converted.
func scaledLayer(t *testing.T, experts, matrix int) (*expertFile, []Layer) {
	m := newExpertFile(t, experts, []int{matrix, matrix, 4, 24})
	layers := m.layers()
	layers[0].Extent = func(expert, part int) (*os.File, int64) {
		if part > 1 {
			return nil, 0
		}
		return m.file, int64(m.offset(ExpertKey{0, expert}, part))
	}
	return m, layers
}

func TestSmallPartsShareACopyInEveryTier(t *testing.T) {
	const experts = 8
	m, layers := scaledLayer(t, experts, 3000)
	for name, c := range map[string]struct {
		tier   ArenaOption
		copies int // of each expert
	}{
		"ring": {WithHostTier(0), 2}, "direct": {WithDirectIO(), 2}, "pinned-file": {wholeTier, 3},
	} {
		dev := lateDiscrete(t)
		_, cache := openCache(t, dev, m.slots(1), layers, c.tier, func(c *arenaConfig) { c.pinPiece = pinPiece })
		succeed(t, newCacheUser(t, dev, m, cache).sweep(t.Context()))
		if copies := dev.Calls("Copy") - experts; copies != experts*c.copies { // less those that stand for kernels
			t.Errorf("%s: %d copies for %d experts", name, copies, experts)
		}
	}
}

func TestScalesArePinnedEvenIfSomeOfTheFileCannotBe(t *testing.T) {
	m, layers := scaledLayer(t, 64, 5000)
	dev := lateDiscrete(t)
	logger, warnings := logLines()
	_, cache := openCache(t, dev, m.slots(1), layers, wholeTier, logger)
	u := newCacheUser(t, dev, m, cache)
	dev.LimitPinned(dev.Live().PinnedBytes + m.slots(56))
	succeed(t, u.sweep(t.Context()))
	if s := cache.Stats(); warnings() != 1 || s.Host.Hits == 0 || s.Source.Bytes%5000 != 0 {
		t.Errorf("%d warnings: %+v", warnings(), s)
	}
}

func TestAFewScalesBetweenMatricesDoNotCutAFileIntoPieces(t *testing.T) {
	page := os.Getpagesize()
	for gap, want := range map[int]int{100: 1, 3 * page: 1, 30 * page: 8} {
		var spans []fileSpan
		for i := range 8 {
			spans = append(spans, fileSpan{offset: 24 + i*(1024*page+gap), size: 1024 * page})
		}
		if got := mergeToPages(spans); len(got) != want {
			t.Errorf("gaps of %d bytes leave %d spans, want %d", gap, len(got), want)
		}
	}
}
