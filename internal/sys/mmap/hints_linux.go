package mmap

import "golang.org/x/sys/unix"

const (
	populate = unix.MAP_POPULATE
	hugePage = 2 << 20
)

func adviseHugePages(mapping []byte) {
	if len(mapping) >= hugePage {
		_ = unix.Madvise(mapping, unix.MADV_HUGEPAGE) // the memory works the same if the system declines
	}
}
