package memory

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
)

func TestPartsAreAlignedAndApart(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		sizes := rapid.SliceOf(rapid.IntRange(0, 1000)).Draw(t, "sizes")
		layout, end := NewSlotLayout(sizes...), 0
		for part, size := range sizes {
			if at := layout.Offset(part); at < end || at%16 != 0 {
				t.Fatalf("part %d is at %d, after one that ends at %d", part, at, end)
			}
			end = layout.Offset(part) + size
		}
		if layout.Size() < end || layout.Size()%device.Alignment != 0 {
			t.Fatalf("size %d for parts that end at %d", layout.Size(), end)
		}
	})
}

func TestClassesWasteLittleAndStarveNoLayer(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var layers []Layer
		total, largest := 0, 0
		for _, size := range rapid.SliceOfN(rapid.IntRange(100_000, 2_000_000), 1, 40).Draw(t, "sizes") {
			l := Layer{Experts: rapid.IntRange(1, 64).Draw(t, "experts"), Slot: NewSlotLayout(size)}
			layers, total, largest = append(layers, l), total+l.Experts*l.Slot.Size(), max(largest, l.Slot.Size())
		}
		budget := total * rapid.IntRange(0, 110).Draw(t, "percent") / 100
		plans := planArena(budget, layers)
		bytes, slots := planTotals(plans)
		if bytes > max(budget, largest) || budget >= total && bytes != total {
			t.Fatalf("%d bytes from a budget of %d, for experts of %d", bytes, budget, total)
		}
		for _, p := range plans {
			if p.slots == 0 || p.slots > p.experts || p.slots < p.experts && bytes+p.size <= budget {
				t.Fatalf("%+v, with %d bytes to spare", p, budget-bytes)
			}
			for _, i := range p.layers {
				if used := float64(layers[i].Slot.bytes) / float64(p.size); used > 1 || slots >= 32 && used < 0.95 {
					t.Fatalf("layer %d uses %.3f of its slots, in an arena of %d", i, used, slots)
				}
			}
		}
	})
}

func TestEveryClassKeepsTheSameShareOfItsExperts(t *testing.T) {
	small, large := Layer{Experts: 128, Slot: NewSlotLayout(2654208)}, Layer{Experts: 128, Slot: NewSlotLayout(3059712)}
	layers := slices.Repeat([]Layer{small, small, large}, 16)
	plans := planArena(16*32*(2*2654208+3059712), layers)
	if len(plans) != 2 || plans[0].slots != 16*32 || plans[1].slots != 32*32 {
		t.Errorf("%+v", plans)
	}
}

func TestTheRingHasAnEvenCountOfSlotsUnlessTheDeviceIsIntegrated(t *testing.T) {
	m := newExpertFile(t, 4, smallExpert)
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for asked, want := range map[int]int{-1: 2, 0: 2, 2: 2, 3: 4, 8: 8} {
			arena, cache, err := NewDeviceArena(dev, 1, m.layers(), asked, WithHostTier(1<<30))
			succeed(t, err)
			if dev.Info().Integrated {
				want = 0
				succeed(t, cache.Fill(t.Context(), nil))
			}
			if arena.Ring().Slots() != want || cache.Stats().PinnedBytes != want*m.slots(1) ||
				arena.Slots() != 1 || arena.Bytes() != m.slots(1) || arena.Dev() == 0 {
				t.Errorf("asked for %d: %d ring slots and %d slots, %+v", asked, arena.Ring().Slots(), arena.Slots(), cache.Stats())
			}
			succeed(t, arena.Free())
		}
	})
}

func TestABadArenaIsRefusedByName(t *testing.T) {
	dev, source := devicetest.Watch(t, host.New()), expertFileLayer{}
	for want, layer := range map[string]Layer{
		"these layers have 0":    {},
		"no source":              {Experts: 1, Slot: NewSlotLayout(1)},
		"-2 experts":             {Experts: -2},
		"an expert has 0 bytes":  {Experts: 1, Source: source},
		"part 1 has -5 bytes":    {Experts: 1, Source: source, Slot: NewSlotLayout(100, -5)},
		"1099511627776 experts,": {Experts: 1 << 40, Source: source, Slot: NewSlotLayout(1)},
	} {
		if _, _, err := NewDeviceArena(dev, 1<<20, []Layer{layer}, 2); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, _, err := NewDeviceArena(dev, -1, nil, 2); err == nil || !strings.Contains(err.Error(), "-1 bytes") {
		t.Errorf("got %v", err)
	}
}
