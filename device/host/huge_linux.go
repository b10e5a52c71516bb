package host

import "golang.org/x/sys/unix"

// adviseHugePages spares kernels that sweep through weights most of their TLB misses. It is only
// advice: the memory works the same if the system declines.
func adviseHugePages(mem []byte) { _ = unix.Madvise(mem, unix.MADV_HUGEPAGE) }
