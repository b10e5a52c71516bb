package stress

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// A script is prompts and single tokens for one model, with the logits that follow each.
type script struct {
	model, layers int
	ids           [][]int
	logits        [][]float32
}

func writeScripts(t *testing.T, dev device.Device, paths []string, n int) []script {
	_, models := load(t, []ops.Option{ops.Device(dev), ops.ExpertShare(1)}, paths...)
	rng, scripts := rand.New(rand.NewPCG(*seed, 0)), make([]script, n)
	for i := range scripts {
		s, m := &scripts[i], models[i%len(models)]
		s.model, s.layers = i%len(models), layersOf(t, paths[i%len(models)])
		sequence := must(m.NewSequence())
		for turn := range 1 + rng.IntN(12) {
			ids := make([]int, 1)
			if turn == 0 || rng.IntN(8) == 0 {
				ids = make([]int, 1+rng.IntN(24)) // on both sides of what the cache treats as a prompt
			}
			for j := range ids {
				ids[j] = rng.IntN(m.Vocabulary())
			}
			s.ids, s.logits = append(s.ids, ids), append(s.logits, slices.Clone(must(sequence.Append(t.Context(), ids))))
		}
		check(t, sequence.Close())
	}
	return scripts
}

func layersOf(t *testing.T, path string) int {
	ckpt := must(checkpoint.Open(path))
	defer func() { check(t, ckpt.Close()) }()
	return ckpt.Layers()
}

// A workload is goroutines that play scripts on one runtime until they have taken enough steps.
type workload struct {
	rt        *ops.Runtime
	models    []*llm.Model
	scripts   []script
	left      atomic.Int64 // layer steps; those of a cancelled run do not count
	cancelled atomic.Int64
	faults    *devicetest.Faulty // if not nil, it fails a call in about every fourth run
	failed    atomic.Int64
}

func (c *workload) work(ctx context.Context, rng *rand.Rand) error {
	for c.left.Load() > 0 {
		if err := c.play(ctx, c.scripts[rng.IntN(len(c.scripts))], rng); err != nil {
			c.left.Store(0)
			return err
		}
		if rng.IntN(4) == 0 {
			if _, err := c.rt.Cleanup(); err != nil && !errors.Is(err, devicetest.ErrInjected) {
				return err
			}
		}
	}
	return nil
}

func (c *workload) play(ctx context.Context, s script, rng *rand.Rand) error {
	sequence, err := c.models[s.model].NewSequence()
	if err != nil {
		return err
	}
	defer sequence.Close()
	took := time.Millisecond
	for turn := 0; turn < len(s.ids) && c.left.Load() > 0; {
		patience := time.Hour
		if rng.IntN(4) == 0 {
			patience = time.Duration(rng.Float64() * float64(took))
		}
		if c.faults != nil && rng.IntN(4) == 0 {
			c.faults.FailAt(rng.IntN(50))
		}
		start := time.Now()
		limited, cancel := context.WithTimeout(ctx, patience)
		logits, err := read(limited, c.models[s.model], sequence, s.ids[turn], rng.IntN(2) == 0)
		cancel()
		switch {
		case errors.Is(err, context.DeadlineExceeded) && patience < time.Hour:
			c.cancelled.Add(1)
		case errors.Is(err, devicetest.ErrInjected):
			c.failed.Add(1)
		case err != nil:
			return err
		case !sameBits(logits, s.logits[turn]):
			return errors.Errorf("model %d, turn %d of %v: the logits differ from a resident run's", s.model, turn, s.ids)
		default:
			took, turn = time.Since(start), turn+1
			c.left.Add(-int64(s.layers))
		}
	}
	return nil
}

// read appends ids, alone or in a batch with a fork of the sequence that decodes.
func read(ctx context.Context, m *llm.Model, s *llm.Sequence, ids []int, batched bool) ([]float32, error) {
	if !batched {
		return s.Append(ctx, ids)
	}
	fork, err := s.Fork()
	if err != nil {
		return nil, err
	}
	defer fork.Close()
	entries := []llm.Entry{{Sequence: fork, IDs: ids[:1], Best: 1}, {Sequence: s, IDs: ids}}
	m.Step(ctx, entries)
	return entries[1].Logits, entries[1].Err
}

func TestSixteenGoroutinesOnAFewSlotsGetTheBitsOfAResidentRun(t *testing.T) {
	runConcurrently(t, false)
}

func TestSixteenGoroutinesGetThoseBitsWhileDeviceCallsFail(t *testing.T) { runConcurrently(t, true) }

// runConcurrently has two models share a runtime: one quantised and trained, and one with recurrent state.
func runConcurrently(t *testing.T, faulty bool) {
	const goroutines, slots = 16, 5
	paths, total := []string{reference.Gopher(t), Hybrid(t).Save()}, *steps
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		scripts, tiers := writeScripts(t, dev, paths, 4+total/500), Tiers(dev)
		for i, tier := range tiers {
			t.Run(tier.Name, func(t *testing.T) {
				c, dev := &workload{scripts: scripts}, devicetest.NewFaulty(dev)
				if faulty {
					c.faults = dev
				}
				c.rt, c.models = load(t, append(tier.on(dev), ops.ExpertMemory(slots*slotBytes(t, dev, paths[0])), ops.RingSlots(2)), paths...)
				share := int64((total + len(tiers) - 1) / len(tiers))
				c.left.Store(share)
				var everyone sync.WaitGroup
				for g := range goroutines {
					everyone.Go(func() {
						if err := c.work(t.Context(), rand.New(rand.NewPCG(*seed, uint64(1+i*goroutines+g)))); err != nil {
							t.Error(err)
						}
					})
				}
				everyone.Wait()
				dev.FailAt(-1)
				stats := c.rt.Stats()
				t.Logf("%d layer steps, %d runs cancelled, %d failed, %d evictions",
					share-c.left.Load(), c.cancelled.Load(), c.failed.Load(), stats.Cache.Evictions)
				if c.cancelled.Load() == 0 || faulty && c.failed.Load() == 0 || stats.Cache.Evictions < int(share) || stats.Workspace.LentBytes != 0 {
					t.Errorf("the load was too light, or left scratch memory on loan: %+v", stats)
				}
			})
		}
	})
}

func slotBytes(t *testing.T, dev device.Device, path string) int {
	ckpt, rt := must(checkpoint.Open(path)), must(ops.NewRuntime(ops.Device(dev), ops.ExpertMemory(0)))
	defer func() { check(t, rt.Close()); check(t, ckpt.Close()) }()
	return must(llm.Describe(rt, ckpt, llm.Options{})).Plan.SlotBytes
}
