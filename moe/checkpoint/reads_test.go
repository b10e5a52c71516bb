package checkpoint_test

import (
	"flag"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/testing/stress"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

var allReads = flag.Bool("all", false, "fail every read, and not a sample")

// A flakyDisk fails one read, after spoiling its buffer.
type flakyDisk struct {
	before atomic.Int64 // reads that have yet to succeed first
	short  bool         // the read ends halfway, as if at the end of the file
}

func (d *flakyDisk) read(f *os.File, dst []byte, offset int64) (int, error) {
	if d.before.Add(-1) != -1 {
		return f.ReadAt(dst, offset)
	}
	for i := range dst {
		dst[i] = 0x7f
	}
	if d.short {
		n, _ := f.ReadAt(dst[:len(dst)/2], offset)
		return n, io.EOF
	}
	return 0, &os.PathError{Op: "read", Path: f.Name(), Err: syscall.EIO}
}

func (d *flakyDisk) explains(err error, dir string) bool {
	if !strings.Contains(err.Error(), dir) {
		return false
	}
	return errors.Is(err, syscall.EIO) || d.short && errors.Is(err, io.ErrUnexpectedEOF)
}

func TestAfterAnyReadFailsOrFallsShortTheNextTryIsRight(t *testing.T) {
	disk, stride := &flakyDisk{}, 23
	if *allReads {
		stride = 1
	} else if testing.Short() {
		stride = 131
	}
	checkpoint.InterceptReads(t, disk.read)
	// The folder's experts are read as they lie, and the GGUF's come from several files.
	for _, path := range []string{stress.Hybrid(t).Save(), variant.GGUF(t, "gpt_oss").SaveSplit(3)[0]} {
		cpu, discrete := devicetest.Watch(t, host.New()), devicetest.Watch(t, devicetest.Delay(devicetest.Discrete(host.New()), 1))
		for _, dev := range []*devicetest.Faulty{cpu, discrete} {
			disk.before.Store(-1)
			want := stress.Resident(t, path, dev)
			for i, tier := range stress.Tiers(dev) {
				rounds := 0
				for read := 7 * i % stride; disk.before.Load() < 0; read, rounds = read+stride, rounds+1 {
					for _, disk.short = range []bool{false, true} {
						if *allReads || disk.short == (rounds%2 == 1) {
							disk.before.Store(int64(read))
							tellOnFlakyDisk(t, &stress.Scenario{Path: path, Options: append(tier.Options, ops.Device(dev))}, want, disk)
						}
					}
				}
				t.Logf("%s, %s: failed %d reads", filepath.Base(path), tier.Name, rounds-1)
				disk.before.Store(-1)
			}
		}
	}
}

func tellOnFlakyDisk(t *testing.T, s *stress.Scenario, want stress.Results, disk *flakyDisk) {
	t.Helper()
	read, dir := disk.before.Load(), filepath.Dir(s.Path)
	stress.NoLeaks(t, dir, func() {
		defer func() { check(t, s.Close()) }()
		for _, stage := range s.Stages(t) {
			err := want.Try(t, stage)
			if err != nil && disk.explains(err, dir) {
				err = want.Try(t, stage)
			}
			check(t, errors.Wrapf(err, "failing read %d: %s", read, stage.Name))
		}
	})
}
