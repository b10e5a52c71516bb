// Package dataset reads what a language model is to learn from, and deals it into batches.
package dataset

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/pkg/errors"
	"golang.org/x/sync/errgroup"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/tokenizer"
)

// maxBytes is the largest file, whose examples are all held in memory.
const maxBytes = 512 << 20

// Text is how a model spells things, as an engine.Files tells it. A file of ids needs neither method.
type Text interface {
	Tokenizer() (*tokenizer.Tokenizer, error)
	Template(context.Context) (*chat.Template, error)
}

// A Reader reads files for one model.
type Reader struct {
	Text       Text
	Vocabulary int
	Longest    int       // the most tokens that an example may have
	Piece      int       // the most in each of the pieces that plain text is cut into
	Now        time.Time // for a chat template that tells the date; zero for the present
}

// A Set is the examples of one file.
type Set struct {
	Examples []llm.Example
	Plain    bool // they are consecutive pieces of one text
}

// Read reads a file of JSON objects, usually one on each line, or else of plain text. The error for a bad
// object names its line.
func (r Reader) Read(ctx context.Context, path string) (set Set, err error) {
	text, err := readText(path)
	switch extension := strings.ToLower(filepath.Ext(path)); {
	case err != nil:
	case len(bytes.TrimSpace(text)) == 0:
		err = errors.New("it is empty")
	case extension == ".csv" || extension == ".tsv":
		err = errors.New("a table cannot be trained on as it is: write its rows as JSON Lines")
	case slices.Contains([]string{".jsonl", ".ndjson", ".json"}, extension) || recordStart.Match(text):
		set.Examples, err = r.records(ctx, text)
	default:
		set.Plain = true
		set.Examples, err = r.pieces(string(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))))
	}
	return set, errors.Wrap(err, path)
}

func readText(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err) // which the caller names
	}
	defer f.Close()
	tooLarge := errors.Errorf("it is over the limit of %d MiB", maxBytes>>20)
	if info, err := f.Stat(); err == nil && info.Size() > maxBytes {
		return nil, tooLarge
	}
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), maxBytes+1))
	if err != nil {
		return nil, errors.WithStack(err)
	} else if len(text) > maxBytes {
		return nil, tooLarge
	}
	number := 0
	for line := range bytes.Lines(text) {
		if number++; !utf8.Valid(line) || slices.Contains(line, 0) {
			return nil, errors.Errorf("line %d is not text in UTF-8", number)
		}
	}
	return text, nil
}

// pieces overlap by a token, so that each is predicted once.
func (r Reader) pieces(text string) (examples []llm.Example, err error) {
	tok, err := r.Text.Tokenizer()
	if err != nil {
		return nil, err
	}
	ids, err := tok.EncodePrompt(text)
	if err != nil {
		return nil, err
	}
	ids = ended(tok, ids)
	start := tok.Start()
	size := min(r.Piece, r.Longest) - len(start)
	if size < 2 || len(ids) < 2 {
		return nil, errors.Errorf("a text of %d tokens, in pieces of %d, has nothing to predict", len(ids), size+len(start))
	}
	ids = ids[len(start):]
	for first := 0; first == 0 || first < len(ids)-1; first += size - 1 {
		e := llm.Example{IDs: slices.Concat(start, ids[first:min(first+size, len(ids))])}
		if first > 0 {
			e.Counted = countFrom(len(start)+1, len(e.IDs))
		}
		examples = append(examples, e)
	}
	return examples, nil
}

// records encodes on all cores, and reports the first line that fails.
func (r Reader) records(ctx context.Context, text []byte) ([]llm.Example, error) {
	records, err := parse(text)
	if err != nil {
		return nil, err
	}
	examples, errs := make([]llm.Example, len(records)), make([]error, len(records))
	var workers errgroup.Group
	var failed atomic.Bool
	workers.SetLimit(runtime.GOMAXPROCS(0))
	for i := 0; i < len(records) && !failed.Load() && ctx.Err() == nil; i++ {
		workers.Go(func() error {
			if examples[i], errs[i] = r.encode(ctx, &records[i]); errs[i] != nil {
				failed.Store(true)
			}
			return nil
		})
	}
	if err := cmp.Or(workers.Wait(), ctx.Err()); err != nil {
		return nil, err
	}
	for i, err := range errs {
		if err != nil {
			return nil, errors.Wrapf(err, "line %d", records[i].line)
		}
	}
	return examples, nil
}
