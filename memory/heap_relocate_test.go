package memory

import (
	"reflect"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
)

// heapChat runs short prompts and then a long one, with KV buffers that grow in steps and live
// throughout, and returns the figures before and after Cleanup. A token is 512 bytes of a KV
// buffer and 4 KiB of a tensor.
func heapChat(t *testing.T, dev device.Device, cfg HeapConfig, prompts ...int) (before, after HeapStats) {
	const buffers, step, marked = 24, 256, 4096
	r := newHeapRig(t, dev, cfg)
	probe := newHeapProbe(t, dev, marked, r.s)
	defer probe.close()
	var kv [buffers]Handle
	tokens, room := 0, 0
	for _, prompt := range prompts {
		tokens += prompt
		for i, old := range kv {
			if x := r.touched(prompt << 12); tokens <= room {
				r.layer(prompt << 12)
				r.free(x)
			} else {
				kv[i] = r.touched(heapRound(tokens, step) * 512)
				if ptr := r.hold(kv[i]); room == 0 {
					probe.write(r.s, ptr, i, marked)
				} else {
					heapOK(t, r.s.Copy(ptr, r.hold(old), marked))
				}
				r.free(old)
				r.layer(prompt << 12)
				r.Done(old)
				r.Done(kv[i])
				r.free(x)
			}
		}
		room = heapRound(tokens, step)
	}
	before = r.Stats()
	r.cleanup()
	for i, h := range kv {
		probe.expect(r.s, r.hold(h), i, marked)
		r.Done(h)
	}
	return before, r.Stats()
}

func TestHeapCleanupAfterALongPromptHoldsLessThanNoRelocation(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for _, prompts := range [][]int{{20, 300, 40, 1000}, {520, 2, 200}} {
			before, on := heapChat(t, dev, HeapConfig{}, prompts...)
			offBefore, off := heapChat(t, dev, HeapConfig{NoRelocation: true}, prompts...)
			t.Logf("%v: %d bytes live; %d held, then %d with relocation and %d without", prompts, on.LiveBytes, before.HeldBytes, on.HeldBytes, off.HeldBytes)
			if on.MovedBytes == before.MovedBytes || on.Shape.OutdatedPages != 0 || on.HeldBytes >= off.HeldBytes {
				t.Errorf("with relocation %+v, without %+v", on, off)
			}
			if on.HeldBytes > on.LiveBytes*8/7 {
				t.Errorf("%d bytes are held for %d live", on.HeldBytes, on.LiveBytes)
			}
			if off.MovedBytes != 0 || off.HeldBytes >= offBefore.HeldBytes {
				t.Errorf("without relocation, Cleanup took %+v to %+v", offBefore, off)
			}
		}
	})
}

// outdate returns blocks of n bytes that lie in outdated pages of 1 MiB.
func (r heapRig) outdate(blocks, n int) (handles []Handle) {
	for range blocks {
		handles = append(handles, r.touched(n))
	}
	r.free(r.touched(4 * heapMiB))
	return handles
}

func TestHeapRelocationPassesOverGuardedAndUsedPages(t *testing.T) {
	r := newHostHeapRig(t, HeapConfig{})
	blocks := r.outdate(3, 600<<10)
	guarded, err := r.Guard(blocks[0])
	heapOK(t, err)
	used := r.hold(blocks[1])
	if moved := r.cleanup(); moved != 600<<10 || r.address(blocks[0]) != guarded.Ptr || r.address(blocks[1]) != used {
		t.Fatalf("moved %d bytes, want only the block that nothing holds", moved)
	}
	r.wantShape(ArenaShape{CurrentPages: 1, OutdatedPools: 1, OutdatedPages: 2, OutdatedGuarded: 2})
	r.Unguard(blocks[0])
	r.Done(blocks[1])
	r.cleanup()
	r.wantShape(ArenaShape{CurrentPages: 2})
	if moved := r.cleanup(); moved != 0 {
		t.Errorf("a clean heap moved %d bytes", moved)
	}
}

func TestHeapDropsGuardsBeforeRelocating(t *testing.T) {
	var r heapRig
	var block Handle
	r = newHostHeapRig(t, HeapConfig{DropGuards: func() error { r.Unguard(block); return nil }})
	block = r.outdate(1, 600<<10)[0]
	_, err := r.Guard(block)
	heapOK(t, err)
	r.cleanup()
	r.wantShape(ArenaShape{CurrentPages: 1})
}

func TestHeapRelocationWaitsOnlyForTheStreamsConcerned(t *testing.T) {
	dev := heapHost(t)
	user, bystander, copier := newHeapSpy(t, dev), newHeapSpy(t, dev), newHeapSpy(t, dev)
	r := newHeapRig(t, dev, HeapConfig{})
	r.on(bystander).touched(100)
	r.on(user).address(r.outdate(1, 600<<10)[0])
	if r.on(copier).cleanup() == 0 || user.records != 1 || copier.waits == 0 || bystander.calls() != 0 {
		t.Errorf("the user saw %+v, the copier %+v and the bystander %+v", user, copier, bystander)
	}
}

func TestHeapLosesNothingToAFailedCopy(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		const n = 200 << 10
		r, copier := newHeapRig(t, dev, HeapConfig{}), newHeapSpy(t, dev)
		probe := newHeapProbe(t, dev, n, r.s)
		defer probe.close()
		blocks := r.outdate(3, n)
		visit := func(queue func(device.Stream, device.Ptr, int, int)) {
			for i, h := range blocks {
				queue(r.s, r.hold(h), i, n)
				r.Done(h)
			}
		}
		visit(probe.write)
		copier.failCopy = 3
		if moved, err := r.Cleanup(copier); moved != 0 || !errors.Is(err, errHeapTest) {
			t.Fatalf("moved %d bytes: %v", moved, err)
		}

		// The copies that were queued must not land on whoever gets their places next.
		heir := r.touched(n)
		ptr := r.hold(heir)
		probe.write(r.s, ptr, 99, n)
		heapOK(t, r.s.Sync())
		heapOK(t, copier.Sync())
		probe.expect(r.s, ptr, 99, n)
		r.Done(heir)
		r.free(heir)

		visit(probe.expect)
		if moved := r.cleanup(); moved != 3*n {
			t.Errorf("the next Cleanup moved %d bytes", moved)
		}
		visit(probe.expect)
	})
}

func TestHeapRelocatesWhenPoolsAreTooManyAndRemembersFindingNothing(t *testing.T) {
	r := newHostHeapRig(t, HeapConfig{})
	var blocks []Handle
	for i := range maxOutdatedPools + 2 {
		blocks = append(blocks, r.touched(heapMiB<<i))
		r.hold(blocks[i])
	}
	r.layer(heapMiB)
	plans := r.Stats().Plans
	for range 10 {
		r.layer(heapMiB)
	}
	if s := r.Stats(); plans == 0 || s.Plans != plans || s.MovedBytes != 0 {
		t.Fatalf("want the plans to stop at %d while the shape stays, got %+v", plans, s)
	}
	if r.cleanup(); r.Stats().Plans == plans {
		t.Error("Cleanup made no plan")
	}
	r.layer(heapMiB)
	r.Done(blocks[0])
	r.touched(heapMiB)
	if s := r.Stats(); s.MovedBytes != heapMiB || s.Shape.OutdatedPools != maxOutdatedPools {
		t.Errorf("after the shape changed: %+v", s)
	}
}

func TestHeapUnderPressureReclaimsRelocatesAndRetriesOnce(t *testing.T) {
	ledger, dev, reclaims := NewLedger(4*heapMiB), heapHost(t), 0
	scratch := NewWorkspacePool(newHeapStream(t, dev), WorkspaceLedger(ledger))
	defer scratch.Close()
	r := newHeapRig(t, dev, HeapConfig{Ledger: ledger, Reclaim: func() error {
		reclaims++
		_, err := scratch.Trim()
		return err
	}})
	_, err := scratch.Ensure(heapMiB)
	heapOK(t, err)
	var blocks []Handle
	for range 4 {
		blocks = append(blocks, r.touched(heapMiB/2))
	}
	r.free(r.touched(100), blocks[0], blocks[2]) // leaves an empty page and two half-empty ones

	r.touched(3 * heapMiB)
	if s := r.Stats(); reclaims != 1 || s.MovedBytes != heapMiB/2 || s.DeviceAllocs != 4 {
		t.Fatalf("%d reclaims, and %+v", reclaims, s)
	}

	_, err = r.AllocDedicated(1000)
	var oom *OutOfMemoryError
	if !errors.As(err, &oom) || !errors.Is(err, device.ErrOutOfMemory) || reclaims != 2 ||
		*oom != (OutOfMemoryError{Wanted: 1000, Held: 4 * heapMiB, Free: 0}) {
		t.Errorf("after %d reclaims: %v", reclaims, err)
	}
}

func TestHeapCleanupSaysWhenAnOutdatedPageHasNowhereToGo(t *testing.T) {
	r := newHostHeapRig(t, HeapConfig{Ledger: NewLedger(3 * heapMiB)})
	r.touched(600 << 10)
	big := r.touched(2 * heapMiB)
	if _, err := r.Cleanup(r.s); !errors.Is(err, device.ErrOutOfMemory) {
		t.Fatalf("got %v, want an out-of-memory error", err)
	}
	r.free(big)
	r.touched(heapMiB) // leaves a hole, though no room for a page
	r.cleanup()
	r.wantShape(ArenaShape{CurrentPages: 1})
}

func TestRelocationPlansEmptyWholePagesFewestLiveBytesFirst(t *testing.T) {
	pages := []pageSnapshot{
		{live: 90, blocks: []int{90}, holes: []int{10}},
		{outdated: true, live: 12, blocks: []int{8, 4}},
		{outdated: true, live: 6, blocks: []int{6}},
		{outdated: true, held: true, live: 1, blocks: []int{1}},
	}
	hole := snapshotIndex{0, 0}
	first := plannedMove{snapshotIndex{2, 0}, hole}
	for allowance, want := range map[int]relocationPlan{
		0:  {moves: []plannedMove{first}},
		7:  {moves: []plannedMove{first}},
		50: {moves: []plannedMove{first, {snapshotIndex{1, 0}, theNewPage}, {snapshotIndex{1, 1}, hole}}, newPage: 8},
	} {
		if got := planRelocation(pages, tooManyPools, allowance); !reflect.DeepEqual(got, want) {
			t.Errorf("with %d bytes allowed: got %+v, want %+v", allowance, got, want)
		}
	}
}
