package tty

import "golang.org/x/sys/unix"

const getMode, setMode = unix.TIOCGETA, unix.TIOCSETA

const noKey = 0xff // _POSIX_VDISABLE
