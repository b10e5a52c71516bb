//go:build !linux

package memory

import (
	"os"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

const mapFlags = unix.MAP_SHARED

func openDirect(*os.File) (directFile, error) {
	return nil, errors.New("only Linux has it")
}
