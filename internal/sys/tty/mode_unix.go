//go:build linux || darwin

package tty

import (
	"io"
	"os"
	"os/signal"

	"golang.org/x/sys/unix"
)

// A mode is how a terminal was set up.
type mode struct {
	fd  int
	old *unix.Termios
}

func readMode(terminal *os.File, _ io.Writer) (m *mode, err error) {
	m = &mode{fd: int(terminal.Fd())}
	m.old, err = unix.IoctlGetTermios(m.fd, getMode)
	return m, err
}

// passKeys makes the terminal pass on each key at once, and show none. Ctrl-C is one of them if asked.
// Ctrl-\ always is, since its signal would end the program before it has restored the terminal.
func (m *mode) passKeys(ctrlC bool) error {
	mode := *m.old
	mode.Iflag &^= unix.ICRNL
	mode.Lflag &^= unix.ICANON | unix.ECHO | unix.IEXTEN
	mode.Cc[unix.VMIN], mode.Cc[unix.VTIME], mode.Cc[unix.VQUIT] = 1, 0, noKey
	if ctrlC {
		mode.Cc[unix.VINTR] = noKey
	}
	return unix.IoctlSetTermios(m.fd, setMode, &mode)
}

func (m *mode) restore() error { return unix.IoctlSetTermios(m.fd, setMode, m.old) }

// onResume calls f each time that the program goes on after being stopped.
func onResume(f func()) (stop func()) {
	resumed, done := make(chan os.Signal, 1), make(chan struct{})
	signal.Notify(resumed, unix.SIGCONT)
	go func() {
		defer close(done)
		for range resumed {
			f()
		}
	}()
	return func() {
		signal.Stop(resumed)
		close(resumed)
		<-done
	}
}
