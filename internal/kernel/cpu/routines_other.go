//go:build !amd64

package cpu

// available returns the routines that this processor can run, fastest first.
func available() []routines { return []routines{plain{}} }
