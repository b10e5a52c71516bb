package mmap_test

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime/debug"
	"testing"

	"github.com/sluice/sluice/internal/sys/mmap"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func writeFaults(b *byte) (faulted bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { faulted = recover() != nil }()
	*b = 1
	return false
}

func TestOnlyGuardedAndReservedPagesFault(t *testing.T) {
	page := os.Getpagesize()
	memory, err := mmap.Anonymous(2 * page)
	check(t, err)
	check(t, mmap.Guard(memory[page:]))
	reserved, err := mmap.Reserve(1 << 36)
	check(t, err)
	if before, guarded, absent := writeFaults(&memory[page-1]), writeFaults(&memory[page]), writeFaults(&reserved[1<<35]); before || !guarded || !absent {
		t.Errorf("faults before the guard: %v, in it: %v, in reserved addresses: %v", before, guarded, absent)
	}
	check(t, mmap.Unmap(memory))
	check(t, mmap.Unmap(reserved))
}

func TestAFileIsMappedFromAnyPageToTheEndOfItsLast(t *testing.T) {
	page := os.Getpagesize()
	data := make([]byte, 20*page+5)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	f, err := os.Create(filepath.Join(t.TempDir(), "file"))
	check(t, err)
	defer f.Close()
	check(t, f.Truncate(int64(len(data))))
	written, err := mmap.Writable(f, len(data))
	check(t, err)
	copy(written, data)
	check(t, mmap.Unmap(written))

	for first := range 21 {
		read, err := mmap.ReadOnly(f, int64(first*page), (21-first)*page)
		check(t, err)
		if !bytes.HasPrefix(read, data[first*page:]) || read[len(read)-1] != 0 || !writeFaults(&read[0]) {
			t.Errorf("from page %d, the mapping has other bytes or can be written", first)
		}
		check(t, mmap.Unmap(read))
	}
}
