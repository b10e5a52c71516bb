package stress

import (
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// runShortOfMemory runs the scenario, and calls take before each stage from loading on. A stage that then runs out
// of memory is tried again once the memory has been given back. It returns how many did.
func runShortOfMemory(t *testing.T, s *Scenario, want Results, take, giveBack func()) (refused int) {
	t.Helper()
	defer func() { check(t, s.Close()) }()
	for _, stage := range s.Stages(t) {
		if s.rt != nil {
			take()
		}
		err := want.Try(t, stage)
		if giveBack(); errors.Is(err, device.ErrOutOfMemory) {
			refused++
			err = want.Try(t, stage)
		}
		check(t, errors.Wrap(err, stage.Name))
	}
	return refused
}

func TestMemoryThatRunsOutAtAnyMomentIsAnErrorAndNoLastingHarm(t *testing.T) {
	path := Hybrid(t).Save()
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		want := Resident(t, path, dev)
		for _, tier := range Tiers(dev) {
			refused := 0
			for _, spare := range []int{0, 40 << 10, 300 << 10, 3 << 20} {
				f := devicetest.NewFaulty(dev)
				lift := func() { f.LimitMemory(-1); f.LimitPinned(-1) }
				refused += runShortOfMemory(t, &Scenario{Path: path, Options: tier.on(f)}, want, func() { f.LimitMemory(f.Live().DeviceBytes + spare) }, lift)
				refused += runShortOfMemory(t, &Scenario{Path: path, Options: tier.on(f)}, want, func() { f.LimitPinned(f.Live().PinnedBytes + spare) }, lift)
				if leaks := f.Leaks(); len(leaks) > 0 {
					t.Fatalf("%s, with %d bytes to spare: leaked %v", tier.Name, spare, leaks)
				}
			}
			if refused == 0 {
				t.Errorf("%s: memory never ran out", tier.Name)
			}
		}
	})
}

func TestAContextThatOutgrowsItsReserveTakesRoomFromAnAutomaticArena(t *testing.T) {
	if testing.Short() {
		t.Skip("writes a model of 100 MB")
	}
	ckpt := must(checkpoint.Open(job{layers: 2, experts: 1024, topK: 8, hidden: 512, prompt: 4096}.save(t)))
	defer func() { check(t, ckpt.Close()) }()
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		if dev.Info().Integrated {
			t.Skip("its arena is outside the memory that the test can limit")
		}
		// read gives a model a prompt far longer than it has left room for.
		read := func(limit int, opts ...ops.Option) (logits []float32, before, after int, err error) {
			f := devicetest.NewFaulty(dev)
			f.LimitMemory(limit)
			rt := must(ops.NewRuntime(append(opts, ops.Device(f))...))
			defer func() { check(t, rt.Close()) }()
			s := must(must(llm.Load(rt, ckpt, llm.Options{Context: 16})).NewSequence())
			before = rt.Stats().ArenaBytes
			if limit > 0 {
				f.LimitMemory(f.Live().DeviceBytes + 4<<20) // as if earlier tokens had taken the rest
			}
			logits, err = s.Append(t.Context(), randomIDs(1, 300))
			return logits, before, rt.Stats().ArenaBytes, err
		}
		want, _, _, err := read(-1)
		check(t, err)
		got, before, after, err := read(1 << 30)
		if check(t, err); !sameBits(got, want) || after >= before {
			t.Errorf("the arena went from %d bytes to %d, and the bits are the same: %v", before, after, sameBits(got, want))
		}
		if _, before, after, err = read(1<<30, ops.ExpertMemory(before)); !errors.Is(err, device.ErrOutOfMemory) || after != before {
			t.Errorf("an arena of a chosen size went from %d bytes to %d, with the error %v", before, after, err)
		}
	})
}
