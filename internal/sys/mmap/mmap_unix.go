//go:build unix

package mmap

import (
	"os"

	"golang.org/x/sys/unix"
)

func anonymous(n int) ([]byte, error) {
	mapping, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	adviseHugePages(mapping)
	return mapping, err
}

func reserve(n int) ([]byte, error) {
	return unix.Mmap(-1, 0, n, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
}

func guard(pages []byte) error { return unix.Mprotect(pages, unix.PROT_NONE) }

func readOnly(f *os.File, offset int64, n int) ([]byte, error) {
	return unix.Mmap(int(f.Fd()), offset, n, unix.PROT_READ, unix.MAP_SHARED|populate)
}

func writable(f *os.File, n int) ([]byte, error) {
	return unix.Mmap(int(f.Fd()), 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

func unmap(mapping []byte) error { return unix.Munmap(mapping) }
