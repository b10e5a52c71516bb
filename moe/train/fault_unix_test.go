//go:build unix

package train_test

import (
	"errors"
	"os"
	"os/signal"
	"syscall"
	"testing"

	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe/train"
)

// A limit on the size of files has the system itself cut writes short, as a full disk does.
func TestAFullDiskLeavesTheLastSaveWhole(t *testing.T) {
	dir := os.Getenv(childDir)
	if dir == "" {
		dir = copyOf(t, version1)
		if out, err := child(t, dir).Output(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
		if steps := resume(t, dir).Steps(); steps != 3 {
			t.Errorf("the save has step %d, want 3", steps)
		}
		return
	}

	signal.Ignore(syscall.SIGXFSZ)
	var unlimited syscall.Rlimit
	m := resumed(t, nil, dir)
	check(t, errors.Join(m.trainTo(t.Context(), 3), syscall.Getrlimit(syscall.RLIMIT_FSIZE, &unlimited)))
	before, size := contents(dir), uint64(must(os.Stat(tensorsFile(dir))).Size())
	for _, room := range []uint64{0, 5, 1000, size / 2, size - 1} {
		check(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: room, Max: unlimited.Max}))
		reference.Refused(t, m.store.Save(dir, m.dense()...), "saving step 3", "file too large")
		wantSame(t, "the folder", contents(dir), before)
		_, err := train.Resume("", dir)
		reference.Refused(t, err, "making a working file", "file too large")
	}
	check(t, errors.Join(syscall.Setrlimit(syscall.RLIMIT_FSIZE, &unlimited), m.store.Save(dir, m.dense()...)))
}
