package sysmem

import (
	"os"
	"testing"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/sys/mmap"
)

func TestWhatIsMappableUnderALimitCanBeMappedAndIsThenGone(t *testing.T) {
	const spare = 1 << 30
	for _, r := range rlimits {
		t.Run(r.usage, func(t *testing.T) {
			var before unix.Rlimit
			used := readTable(os.DirFS("/"), "proc/self/status")[r.usage] << 10
			if unix.Getrlimit(r.resource, &before) != nil || unix.Setrlimit(r.resource, &unix.Rlimit{Cur: uint64(used + spare), Max: before.Max}) != nil {
				t.Skip("the limit cannot be set")
			}
			defer unix.Setrlimit(r.resource, &before) //nolint:errcheck // it was set to this before

			// The runtime may start threads at any moment, and with cgo each maps up to 128 MiB.
			err := mapAllOf(spare)
			for try := 0; try < 4 && err != nil; try++ {
				time.Sleep(10 * time.Millisecond)
				err = mapAllOf(spare)
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
}

func mapAllOf(spare int) error {
	room := Mappable()
	if free, _, err := Available(); err != nil || free >= room || room >= spare || room < spare/2 {
		return errors.Errorf("with %d bytes to spare, %d are mappable and %d free (%v)", spare, room, free, err)
	}
	mapping, err := mmap.Anonymous(room)
	if err != nil {
		return err
	}
	if left, err := Mappable(), mmap.Unmap(mapping); left > 0 || err != nil {
		return errors.Errorf("%d bytes were left (%v)", left, err)
	}
	return nil
}
