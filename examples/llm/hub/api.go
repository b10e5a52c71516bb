package hub

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

// linkedHash is the header in which the hub names the hash of a file that another host serves.
const linkedHash = "X-Linked-Etag"

// Limits on a listing.
const maxPageBytes, maxPages = 32 << 20, 100

var (
	commitPattern = regexp.MustCompile(`^[0-9a-f]{40}$`)
	hashPattern   = regexp.MustCompile(`^[0-9a-f]{40}(?:[0-9a-f]{24})?$`) // git's SHA-1, or SHA-256
	nextPattern   = regexp.MustCompile(`<([^>]+)>;\s*rel="next"`)
)

// An entry is a file as either kind of listing describes it.
type entry struct {
	Name   string `json:"rfilename"`
	BlobID string `json:"blobId"`
	Path   string
	OID    string
	Type   string
	Size   *int64
	LFS    *struct{ SHA256, OID string }
}

func (e entry) file() file {
	f, hash := file{Name: cmp.Or(e.Name, e.Path)}, cmp.Or(e.BlobID, e.OID)
	if e.LFS != nil {
		hash = cmp.Or(e.LFS.SHA256, e.LFS.OID)
	}
	if hashPattern.MatchString(hash) && e.Size != nil && *e.Size >= 0 {
		f.Hash, f.Size = hash, *e.Size
	}
	return f
}

func (c *client) address(query string, elements ...string) *url.URL {
	address := *c.endpoint
	address.Path, address.RawPath, address.RawQuery = strings.TrimRight(address.Path, "/")+"/"+strings.Join(elements, "/"), "", query
	return &address
}

// list returns the main branch, from the model's description or, where a mirror has none, from its tree.
func (c *client) list(ctx context.Context) (l listing, err error) {
	var info struct {
		SHA      string
		Siblings []entry
	}
	for _, path := range []string{c.repo + "/revision/main", c.repo} {
		_, err = getJSON(ctx, c, c.address("blobs=true", "api/models", path), &info)
		if errors.Is(err, ErrGated) || errors.As(err, new(*transient)) {
			return l, err
		} else if len(info.Siblings) > 0 {
			break
		}
	}
	if len(info.Siblings) == 0 {
		var treeErr error
		if info.Siblings, treeErr = c.tree(ctx); treeErr != nil {
			return l, cmp.Or(err, treeErr)
		}
	}
	for _, e := range info.Siblings {
		if e.Type != "directory" {
			l.Files = append(l.Files, e.file())
		}
	}
	if l.Commit = info.SHA; l.Commit == "" && len(l.Files) > 0 {
		header, err := c.head(ctx, "main", l.Files[0])
		if err != nil {
			return l, err
		}
		l.Commit = header.Get("X-Repo-Commit")
	}
	if !commitPattern.MatchString(l.Commit) {
		return l, errors.Errorf("%s names no commit for it, but %.60q", c.endpoint.Host, l.Commit)
	}
	return l, nil
}

func (c *client) tree(ctx context.Context) (all []entry, err error) {
	address := c.address("recursive=true", "api/models", c.repo, "tree/main")
	for range maxPages {
		var page []entry
		header, err := getJSON(ctx, c, address, &page)
		if err != nil {
			return nil, err
		}
		all = append(all, page...)
		next := nextPattern.FindStringSubmatch(header.Get("Link"))
		if next == nil {
			return all, nil
		}
		link, err := url.Parse(next[1])
		if err != nil {
			return nil, err
		}
		address.RawQuery = link.RawQuery // a mirror may pass on the hub's own address
	}
	return nil, errors.Errorf("its listing has over %d pages", maxPages)
}

func getJSON[T any](ctx context.Context, c *client, address *url.URL, into *T) (http.Header, error) {
	data, header, err := c.get(ctx, address, "", maxPageBytes)
	if err != nil {
		return nil, err
	}
	return header, errors.Wrapf(json.Unmarshal(data, into), "%s does not answer as a hub does", c.endpoint.Host)
}

func (c *client) get(ctx context.Context, address *url.URL, byteRange string, limit int64) (data []byte, header http.Header, err error) {
	err = c.retry(ctx, func() error {
		return c.send(ctx, http.MethodGet, address, byteRange, func(r *http.Response) (err error) {
			header = r.Header
			data, err = io.ReadAll(io.LimitReader(r.Body, limit))
			return err
		})
	})
	return data, header, err
}

func (c *client) source(commit string, f file) *url.URL {
	return c.address("", c.repo, "resolve", commit, f.Name)
}

// read returns the start of a file, up to limit bytes.
func (c *client) read(ctx context.Context, commit string, f file, limit int64) ([]byte, error) {
	byteRange := ""
	if f.Size > limit {
		byteRange = fmt.Sprint("0-", limit-1)
	}
	data, _, err := c.get(ctx, c.source(commit, f), byteRange, limit)
	return data, errors.Wrap(err, printable(f.Name))
}

func (c *client) head(ctx context.Context, commit string, f file) (header http.Header, err error) {
	err = c.retry(ctx, func() error {
		return c.send(ctx, http.MethodHead, c.source(commit, f), "", func(r *http.Response) error {
			if header = r.Header; r.StatusCode == http.StatusOK || header.Get("X-Linked-Size") != "" {
				return nil
			}
			// The length is that of a redirection, so ask where it leads.
			next, err := r.Location()
			if err != nil {
				return err
			}
			return c.send(ctx, http.MethodHead, next, "", func(r *http.Response) error {
				header.Set("Content-Length", r.Header.Get("Content-Length"))
				return nil
			})
		})
	})
	return header, errors.Wrap(err, printable(f.Name))
}

// describe asks for the hash and size of a file, if its listing lacked them.
func (c *client) describe(ctx context.Context, commit string, f *file) error {
	if f.Hash != "" {
		return nil
	}
	header, err := c.head(ctx, commit, *f)
	if err != nil {
		return err
	}
	hash := strings.Trim(strings.TrimPrefix(cmp.Or(header.Get(linkedHash), header.Get("Etag")), "W/"), `"`)
	size, err := strconv.ParseInt(cmp.Or(header.Get("X-Linked-Size"), header.Get("Content-Length")), 10, 64)
	if err != nil || size < 0 || !hashPattern.MatchString(hash) {
		return errors.Errorf("%s gives no size and hash to check %q by", c.endpoint.Host, f.Name)
	}
	f.Hash, f.Size = hash, size
	return nil
}
