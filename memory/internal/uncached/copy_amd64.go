package uncached

import "unsafe"

// Available reports that [Copy] differs from the built-in copy.
const Available = true

const line = 64

// Copy is the built-in copy, but it leaves dst in memory and out of the caches.
func Copy(dst, src []byte) {
	n := min(len(dst), len(src))
	head := min(int(-uintptr(unsafe.Pointer(unsafe.SliceData(dst)))%line), n)
	tail := head + (n-head)/line*line
	copy(dst[:head], src)
	if tail > head {
		streamLines(&dst[head], &src[head], tail-head)
	}
	copy(dst[tail:n], src[tail:])
}

// streamLines copies n > 0 bytes, which make whole lines of dst.
//
//go:noescape
func streamLines(dst, src *byte, n int)
