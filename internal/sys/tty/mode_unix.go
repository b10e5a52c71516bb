//go:build linux || darwin

package tty

import (
	"os"
	"os/signal"

	"golang.org/x/sys/unix"
)

// passKeys makes the terminal pass on each key at once, and show none.
func passKeys(terminal *os.File) (restore func() error, err error) {
	fd := int(terminal.Fd())
	old, err := unix.IoctlGetTermios(fd, getMode)
	if err != nil {
		return nil, err
	}
	mode := *old
	mode.Lflag &^= unix.ICANON | unix.ECHO | unix.IEXTEN
	mode.Cc[unix.VMIN], mode.Cc[unix.VTIME] = 1, 0
	if err := unix.IoctlSetTermios(fd, setMode, &mode); err != nil {
		return nil, err
	}
	resumed, done := make(chan os.Signal, 1), make(chan struct{})
	signal.Notify(resumed, unix.SIGCONT)
	go func() {
		defer close(done)
		for range resumed { // after Ctrl-Z, the shell has set a mode of its own
			_ = unix.IoctlSetTermios(fd, setMode, &mode)
		}
	}()
	return func() error {
		signal.Stop(resumed)
		close(resumed)
		<-done
		return unix.IoctlSetTermios(fd, setMode, old)
	}, nil
}
