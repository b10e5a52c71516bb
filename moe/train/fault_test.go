package train_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/internal/testing/needs"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

// bits returns all that m has learned.
func (m *model) bits() (all []byte) {
	for _, l := range m.store.Layers() {
		all = append(all, reference.Bytes(weights(l))...)
	}
	for _, t := range m.dense() {
		all = append(all, reference.Bytes(t.Values)...)
	}
	return all
}

// smallModel has few experts, so that a step has few calls to fail.
func smallModel(t *testing.T, d *train.FaultyDisk, dev device.Device) *model {
	store := must(d.New(t.TempDir(), adamW, twoLayers(2)...))
	t.Cleanup(func() { check(t, store.Close()) })
	return newModel(store, load(newRuntime(t, dev, ops.ExpertMemory(0), ops.HostMemory(0)), store))
}

// A fault fails the nth call from now, or none if n is negative.
type fault interface {
	FailAt(n int)
	Fired() bool
}

type passingFault struct{ *train.FaultyDisk }

func (f passingFault) FailAt(n int) { f.FaultyDisk.FailAt(n, false) }

// failEach trains m with the nth call of its nth step failing, and has it end where healthy does.
func failEach(t *testing.T, m, healthy *model, f fault, cause error) {
	stride, failures := 1, 0
	if testing.Short() {
		stride = 7
	}
	for n, fired := 0, true; fired; n += stride {
		next := m.store.Steps() + 1
		f.FailAt(n)
		err := m.trainTo(t.Context(), next)
		fired = f.Fired()
		if f.FailAt(-1); err != nil {
			if failures++; !errors.Is(err, cause) {
				t.Fatalf("failing call %d gave %v", n, err)
			}
			m.store.Discard(m.dense()...)
			check(t, m.trainTo(t.Context(), next))
		}
	}
	check(t, healthy.trainTo(t.Context(), m.store.Steps()))
	wantSame(t, "after the failures", m.state(t), healthy.state(t))
	if failures < 2 {
		t.Errorf("only %d steps failed", failures)
	}
}

func TestEachDeviceCallOfAStepCanFail(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		m, healthy := smallModel(t, new(train.FaultyDisk), dev), smallModel(t, new(train.FaultyDisk), dev)
		failEach(t, m, healthy, dev.(*devicetest.Faulty), devicetest.ErrInjected)
	})
}

func TestEachReadOfAStepCanFail(t *testing.T) {
	d := new(train.FaultyDisk)
	failEach(t, smallModel(t, d, nil), smallModel(t, new(train.FaultyDisk), nil), passingFault{d}, train.ErrFull)
}

func TestAStepRefusesTheGradientsOfACancelledPass(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var reads, cancelAt atomic.Int64
	m := smallModel(t, &train.FaultyDisk{Before: func(string) {
		if reads.Add(1) == cancelAt.Load() {
			cancel()
		}
	}}, nil)
	check(t, m.trainTo(ctx, 1))
	before := reads.Load()
	check(t, m.trainTo(ctx, 2))
	perStep := reads.Load() - before
	want := m.bits()
	cancelAt.Store(reads.Load() + perStep - 2) // in the last backward pass

	if err := m.run(ctx, 2); !errors.Is(err, context.Canceled) {
		t.Fatalf("the run gave %v", err)
	}
	reference.Refused(t, m.store.Step(m.dense()...), "incomplete", "Discard", "context canceled")
	wantSame(t, "after the refusal", m.bits(), want)
}

func TestAFailingWorkingFileEndsTheStoreAndSparesTheSave(t *testing.T) {
	needs.UnlockedFiles(t)
	d, dir := new(train.FaultyDisk), t.TempDir()
	m := smallModel(t, d, nil)
	check(t, errors.Join(m.trainTo(t.Context(), 1), m.store.Save(dir, m.dense()...), m.run(t.Context(), 1), d.LoseWorkingFile()))
	before := contents(dir)
	reference.Refused(t, m.store.Save(dir, m.dense()...), "saving step 1")
	for _, err := range []error{m.store.Step(m.dense()...), m.run(t.Context(), 1), m.store.Save(dir, m.dense()...)} {
		reference.Refused(t, err, "step 2 was left half done", "full or failing")
	}
	wantSame(t, "the save", contents(dir), before)
}

func TestEachFileOperationOfNewAndResumeCanFail(t *testing.T) {
	d, dir := new(train.FaultyDisk), t.TempDir()
	for _, begin := range []func() (*train.Store, error){
		func() (*train.Store, error) { return d.New(dir, adamW, twoLayers(3)...) },
		func() (*train.Store, error) { return d.Resume(dir, version1) },
	} {
		want := must(begin())
		for n, fired := 0, true; fired; n++ {
			d.FailAt(n, false)
			store, err := begin()
			fired = d.Fired()
			if d.FailAt(-1, false); err == nil {
				wantSame(t, "weights", reference.Bytes(weights(store.Layers()[1])), reference.Bytes(weights(want.Layers()[1])))
				check(t, store.Close())
			} else if !errors.Is(err, train.ErrFull) {
				t.Errorf("failing operation %d gave %v", n, err)
			}
		}
		if check(t, want.Close()); d.OpenFiles() != 0 {
			t.Errorf("%d files are still open", d.OpenFiles())
		}
	}
}

// A lasting fault leaves the folder as a kill would at that point, since not even cleaning up works.
func TestEachFileOperationOfASaveCanFail(t *testing.T) {
	d := new(train.FaultyDisk)
	store := must(d.New(t.TempDir(), descend, twoLayers(2)[1]))
	defer store.Close()
	earlier, later := t.TempDir(), t.TempDir()
	m := newModel(store, load(newRuntime(t, nil), store))
	check(t, errors.Join(store.Save(earlier, m.dense()...), m.trainTo(t.Context(), 1), store.Save(later, m.dense()...)))

	for _, c := range []struct {
		from    string
		lasting bool
	}{{earlier, false}, {earlier, true}, {t.TempDir(), true}} {
		for n, fired := 0, true; fired; n++ {
			dir := copyOf(t, c.from)
			d.FailAt(n, c.lasting)
			err := store.Save(dir, m.dense()...)
			fired = d.Fired()
			if d.FailAt(-1, false); err != nil && !errors.Is(err, train.ErrFull) || d.OpenFiles() != 1 {
				t.Fatalf("failing operation %d gave %v, with %d files open", n, err, d.OpenFiles())
			}
			switch found, resumeErr := train.Resume(t.TempDir(), dir); {
			case resumeErr == nil:
				want := []string{earlier, later}[found.Steps()]
				wantSame(t, "what is left", must(os.ReadFile(tensorsFile(dir))), must(os.ReadFile(tensorsFile(want))))
				if check(t, found.Close()); err == nil && want != later {
					t.Fatalf("failing operation %d lost the save without a word", n)
				}
			case err == nil || c.from == earlier || !errors.Is(resumeErr, fs.ErrNotExist):
				t.Fatalf("after failing operation %d: %v", n, resumeErr)
			}
			check(t, store.Save(dir, m.dense()...))
			wantSame(t, "the next save", contents(dir), contents(later))
		}
	}
}

const childDir = "SLUICE_TEST_SAVE_TO"

// child runs the calling test again in a process of its own, where childDir names dir.
func child(t *testing.T, dir string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), must(os.Executable()), "-test.run=^"+t.Name()+"$")
	cmd.Env, cmd.Stderr = append(os.Environ(), childDir+"="+dir, "TMPDIR="+t.TempDir()), os.Stderr
	return cmd
}

// The child saves after every step, and prints a line before each operation on a file.
func TestKillAndResume(t *testing.T) {
	if dir := os.Getenv(childDir); dir != "" {
		d := &train.FaultyDisk{Before: func(op string) { fmt.Println(op) }}
		store, err := d.Resume("", dir)
		if errors.Is(err, fs.ErrNotExist) {
			store, err = d.New("", adamW, twoLayers(experts)...)
		}
		check(t, err)
		m := newModel(store, load(newRuntime(t, nil, ops.ExpertShare(0.25)), store))
		if store.Steps() > 0 {
			check(t, store.Restore(m.dense()...))
		}
		for {
			check(t, errors.Join(m.trainTo(t.Context(), store.Steps()+1), store.Save(dir, m.dense()...)))
		}
	}

	dir := t.TempDir()
	for _, at := range []struct {
		op    string
		count int
	}{{"write", 9}, {"rename", 3}, {"read", 900}, {"write", 70}, {"sync", 3}, {"map", 1}, {"mkdir", 3}} {
		cmd := child(t, dir)
		lines := bufio.NewScanner(must(cmd.StdoutPipe()))
		check(t, cmd.Start())
		for at.count > 0 && lines.Scan() {
			if lines.Text() == at.op {
				at.count--
			}
		}
		check(t, cmd.Process.Kill())
		if err := cmd.Wait(); at.count > 0 {
			t.Fatalf("the child ended by itself: %v", err)
		}
	}
	m, unbroken := resumed(t, nil, dir), start(t, nil)
	end := m.store.Steps() + 2
	if end < 7 {
		t.Errorf("the children saved only %d steps", m.store.Steps())
	}
	check(t, errors.Join(m.trainTo(t.Context(), end), unbroken.trainTo(t.Context(), end), m.store.Save(dir, m.dense()...)))
	wantSame(t, "after "+strconv.Itoa(end)+" steps", stateIn(dir), unbroken.state(t))
	if left := must(os.ReadDir(dir)); len(left) != 2 {
		t.Errorf("the folder holds %v", left)
	}
}
