//go:build !linux || race

package sysmem

// Confine does nothing: only Linux is asked for a limit, and not under the race detector, which maps
// several times what the program does.
func Confine(int) (release func()) { return func() {} }
