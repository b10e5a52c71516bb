package tty

import "golang.org/x/sys/unix"

const getMode, setMode = unix.TCGETS, unix.TCSETS

const noKey = 0 // _POSIX_VDISABLE
