package train

import (
	"os"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

// allocate takes the file's blocks now if it can, so that a full disk is met here and not in a step.
func allocate(f *os.File, size int64) error {
	for {
		switch err := unix.Fallocate(int(f.Fd()), 0, 0, size); {
		case errors.Is(err, unix.EOPNOTSUPP):
			return f.Truncate(size)
		case !errors.Is(err, unix.EINTR):
			return err
		}
	}
}
