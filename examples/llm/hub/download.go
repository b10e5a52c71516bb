package hub

import (
	"cmp"
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/dustin/go-humanize"
	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/sys/disk"
)

// maxFileBytes is far above any file, and keeps the sum of their sizes from overflowing.
const maxFileBytes = 1 << 44

// A lack is what has to be downloaded.
type lack struct {
	names []string
	bytes int64 // of those files
	have  int64 // of those, the bytes that an earlier download left
}

func (l lack) String() string {
	if l.have > 0 {
		return humanize.IBytes(uint64(l.bytes-l.have)) + " more of " + humanize.IBytes(uint64(l.bytes))
	}
	return humanize.IBytes(uint64(l.bytes))
}

// download puts the missing files of a selection in their snapshot.
func (r *resolver) download(ctx context.Context, commit string, s selection, missing []file, read reader) error {
	var l lack
	for _, f := range missing {
		if sizeOf(r.cache.blob(f)) != f.Size { // another revision may have brought it
			l.names, l.bytes = append(l.names, f.Name), l.bytes+min(f.Size, maxFileBytes)
			l.have += min(max(sizeOf(r.cache.partial(f)), 0), f.Size)
		}
	}
	if len(l.names) > 0 {
		if err := r.admit(l, s, missing, read); err != nil {
			return err
		}
	}
	var before int64
	for _, f := range missing {
		counts := slices.Contains(l.names, f.Name)
		err := r.fetch(ctx, commit, f, func(done int64) {
			if counts && r.Progress != nil {
				r.Progress(before+done, l.bytes)
			}
		})
		if err != nil {
			return errors.Wrap(err, printable(f.Name))
		} else if counts {
			before += f.Size
		}
	}
	return nil
}

// admit refuses a download that would be in vain, and announces any other.
func (r *resolver) admit(l lack, s selection, missing []file, read reader) error {
	if s.entry == "" {
		if err := checkConfig(s.files[0], read); err != nil {
			return err
		}
	}
	if err := checkRoom(r.cache.dir, uint64(l.bytes-l.have)); err != nil {
		return err
	}
	r.logf("downloading %s (%v) from %s into %s", r.repo, l, r.client.endpoint.Host, r.cache.dir)
	if first := missing[0]; first.Name == s.entry && first.Size > headerBytes && l.have == 0 {
		return checkHeader(first, read)
	}
	return nil
}

func checkRoom(dir string, need uint64) error {
	for _, err := os.Stat(dir); err != nil && dir != filepath.Dir(dir); _, err = os.Stat(dir) {
		dir = filepath.Dir(dir)
	}
	if free, err := disk.Free(dir); err == nil && free < need {
		return errors.Errorf("it needs %s, and %s has %s free; HF_HOME can name another place", humanize.IBytes(need), dir, humanize.IBytes(free))
	}
	return nil
}

// fetch brings one file into its snapshot, unless another process does so first.
func (r *resolver) fetch(ctx context.Context, commit string, f file, progress func(done int64)) error {
	say := sync.OnceFunc(func() { r.logf("waiting for another download of %s", printable(f.Name)) })
	lock, err := r.cache.lock(ctx, f, r.patience.pause, func() {
		say()
		progress(min(max(sizeOf(r.cache.partial(f)), 0), f.Size))
	})
	if err != nil {
		return err
	}
	defer lock.Close()
	if !r.cache.has(commit, f) && sizeOf(r.cache.blob(f)) != f.Size {
		if err := r.fetchBlob(ctx, commit, f, progress); err != nil {
			return err
		}
	}
	if progress(f.Size); r.cache.has(commit, f) {
		return nil
	}
	return r.cache.link(commit, f)
}

// fetchBlob goes on from what an earlier download left. The blob gets its name only once its hash is right.
func (r *resolver) fetchBlob(ctx context.Context, commit string, f file, progress func(done int64)) error {
	path := r.cache.partial(f)
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	out, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	defer out.Close()
	p := &partial{file: f, out: out, progress: progress}
	if err := p.resume(ctx); err != nil {
		return err
	}
	for tries := 2; ; {
		if err := r.client.retry(ctx, func() error { return p.receive(ctx, r.client, commit) }); err != nil {
			return err
		}
		got := hex.EncodeToString(p.sum.Sum(nil))
		if tries--; got == f.Hash {
			break
		} else if tries == 0 {
			out.Close()
			return cmp.Or(os.Remove(path), errors.Errorf("its hash is %s, but should be %s", got, f.Hash))
		}
		r.logf("%s has the wrong hash; downloading it again", printable(f.Name))
		if err := p.restart(); err != nil {
			return err
		}
	}
	if err := cmp.Or(out.Sync(), out.Close()); err != nil {
		return err
	}
	return disk.Rename(path, r.cache.blob(f))
}

// A partial is a blob as it arrives.
type partial struct {
	file
	out      *os.File
	sum      hash.Hash
	done     int64
	most     int64 // that done has been, since a server may start again from the first byte
	progress func(done int64)
}

func (p *partial) reset() {
	if p.sum, p.done = sha256.New(), 0; len(p.Hash) == 2*sha1.Size {
		p.sum = sha1.New()
		fmt.Fprintf(p.sum, "blob %d\x00", p.Size)
	}
}

func (p *partial) restart() error {
	p.reset()
	return p.out.Truncate(0)
}

// resume hashes the bytes that are there.
func (p *partial) resume(ctx context.Context) error {
	const step = 16 << 20
	if sizeOf(p.out.Name()) > p.Size {
		return p.restart()
	}
	for p.reset(); ctx.Err() == nil; p.progress(p.done) {
		n, err := io.CopyN(p.sum, p.out, step)
		if p.done += n; errors.Is(err, io.EOF) {
			p.most = p.done
			return nil
		} else if err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (p *partial) Write(data []byte) (int, error) {
	n, err := p.out.WriteAt(data, p.done)
	p.sum.Write(data[:n])
	p.done += int64(n)
	p.progress(p.done)
	return n, err
}

// receive makes one attempt at the rest.
func (p *partial) receive(ctx context.Context, c *client, commit string) error {
	if p.done == p.Size {
		return nil
	}
	byteRange := ""
	if p.done > 0 {
		byteRange = fmt.Sprint(p.done, "-")
	}
	err := c.send(ctx, http.MethodGet, c.source(commit, p.file), byteRange, func(r *http.Response) error {
		if r.StatusCode != http.StatusPartialContent {
			if err := p.restart(); err != nil {
				return err
			}
		} else if !strings.HasPrefix(r.Header.Get("Content-Range"), fmt.Sprint("bytes ", p.done, "-")) {
			return errors.Errorf("%s sends other bytes than were asked for", c.endpoint.Host)
		}
		if _, err := io.CopyBuffer(p, io.LimitReader(r.Body, p.Size-p.done), make([]byte, 1<<20)); err != nil || p.done == p.Size {
			return err
		}
		return &transient{error: errors.Errorf("%s sent %d of %d bytes", c.endpoint.Host, p.done, p.Size)}
	})
	if t := new(transient); errors.As(err, &t) && p.done > p.most {
		t.advanced, p.most = true, p.done
	}
	return err
}
