package tty

import (
	"io"
	"os"

	"golang.org/x/sys/windows"
)

// A mode is how a console was set up.
type mode struct {
	keys, screen       windows.Handle
	oldKeys, oldScreen uint32
}

func readMode(terminal *os.File, screen io.Writer) (*mode, error) {
	m := &mode{keys: windows.Handle(terminal.Fd())}
	if f, ok := screen.(*os.File); ok && windows.GetConsoleMode(windows.Handle(f.Fd()), &m.oldScreen) == nil {
		m.screen = windows.Handle(f.Fd())
	}
	return m, windows.GetConsoleMode(m.keys, &m.oldKeys)
}

// passKeys makes the console pass on each key at once, as a terminal would, and show none. Ctrl-C is one of them if asked.
func (m *mode) passKeys(ctrlC bool) error {
	_ = windows.SetConsoleMode(m.screen, m.oldScreen|windows.ENABLE_VIRTUAL_TERMINAL_PROCESSING) // it may be no console
	keys := m.oldKeys&^(windows.ENABLE_LINE_INPUT|windows.ENABLE_ECHO_INPUT) | windows.ENABLE_VIRTUAL_TERMINAL_INPUT
	if ctrlC {
		keys &^= windows.ENABLE_PROCESSED_INPUT
	}
	return windows.SetConsoleMode(m.keys, keys)
}

func (m *mode) restore() error {
	_ = windows.SetConsoleMode(m.screen, m.oldScreen)
	return windows.SetConsoleMode(m.keys, m.oldKeys)
}

func onResume(func()) (stop func()) { return func() {} }
