//go:build gpu

package cuda_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/sys/mmap"
)

func TestCopiesFromAFileThatHasShrunkReadThePinnedPages(t *testing.T) {
	const size = 4 << 20
	data := make([]byte, size)
	must(rand.NewChaCha8([32]byte{}).Read(data))
	f := must(os.Create(filepath.Join(t.TempDir(), "mapped")))
	defer f.Close()
	must(f.Write(data))
	mapping := must(mmap.ReadOnly(f, 0, size))
	t.Cleanup(func() { check(t, mmap.Unmap(mapping)) })

	dev, s := openStream(t)
	file, err := dev.Register(mapping)
	if errors.Is(err, device.ErrOutOfMemory) {
		t.Skipf("this system does not pin files there: %v", err)
	}
	check(t, err)
	p, back := must(dev.Alloc(size)), must(dev.AllocPinned(size))
	arrives := func(n int, queued error) {
		t.Helper()
		check(t, queued, s.Copy(back.Ptr, p, size), s.Fill(p, 0, size), s.Sync())
		if !bytes.Equal(back.Bytes[:n], data[1:][:n]) || bytes.Count(back.Bytes[n:], []byte{0}) != size-n {
			t.Errorf("%d bytes came back changed, or changed their neighbours", n)
		}
	}
	check(t, s.Fill(p, 0, size))
	for _, length := range []int64{size, 0} {
		check(t, f.Truncate(length))
		for _, n := range []int{1, 255, 4096, 64 << 10, 64<<10 + 1, 1 << 20} {
			t.Logf("copying %d bytes of a file of %d", n, length)
			arrives(n, s.Copy(p, file.Ptr.Add(1), n))
			arrives(n+1<<20, device.CopyAll(s, []device.Transfer{
				{Dst: p, Src: file.Ptr.Add(1), Bytes: n},
				{Dst: p.Add(n), Src: file.Ptr.Add(1 + n), Bytes: 1 << 20},
			}))
		}
	}
}
