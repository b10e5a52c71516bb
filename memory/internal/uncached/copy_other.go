//go:build !amd64

package uncached

// Available reports that [Copy] differs from the built-in copy.
const Available = false

// Copy is the built-in copy.
func Copy(dst, src []byte) { copy(dst, src) }
