// Package mmap maps memory and files outside Go's heap. Every mapping starts on a page, and lasts
// until it is passed whole to [Unmap], even if its file is closed.
package mmap

import "os"

// Anonymous maps n bytes of zeros. Large mappings get huge pages where the system has them, which
// spares code that sweeps through them most of its TLB misses.
func Anonymous(n int) ([]byte, error) { return anonymous(n) }

// Reserve takes n bytes of addresses that fault when touched, and uses no memory.
func Reserve(n int) ([]byte, error) { return reserve(n) }

// Guard makes whole pages of an anonymous mapping fault when touched.
func Guard(pages []byte) error { return guard(pages) }

// ReadOnly maps n bytes of f from offset, a multiple of the page size. Where it can, it reads them
// in at once, which threads can do side by side.
func ReadOnly(f *os.File, offset int64, n int) ([]byte, error) { return readOnly(f, offset, n) }

// Writable maps the first n bytes of f, so that writes reach the file.
func Writable(f *os.File, n int) ([]byte, error) { return writable(f, n) }

// Unmap releases a mapping.
func Unmap(mapping []byte) error { return unmap(mapping) }
