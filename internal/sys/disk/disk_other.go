//go:build unix && !linux

package disk

import (
	"errors"
	"os"
)

func openDirect(*os.File) (*os.File, error) { return nil, errors.ErrUnsupported }

func allocate(f *os.File, size int64) error { return f.Truncate(size) }
