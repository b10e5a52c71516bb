package cli

import (
	"cmp"
	"context"
	_ "embed"
	"os"
	"path/filepath"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/hub"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/moe/lora"
)

//go:embed gopher-moe.gguf
var gopherMoE []byte

// A Model is the checkpoint that the flags name, of which only the headers have been read.
type Model struct {
	*checkpoint.Checkpoint
	Name    string
	Adapter *lora.Folder // nil without -lora

	flags    *Flags
	unpacked string // the temporary folder of the embedded model
}

// Open opens -model, which it downloads if that names one on the hub, or else the embedded gopher-moe.
func (f *Flags) Open(ctx context.Context, con Console) (_ *Model, err error) {
	m := &Model{flags: f}
	defer func() {
		if err != nil {
			m.Close()
		}
	}()
	var path string
	if f.Model != "" {
		if path, err = con.resolve(ctx, f.Model); err != nil {
			return nil, err
		}
	} else if path, err = m.unpackGopherMoE(); err != nil {
		return nil, errors.Wrap(err, "unpacking the embedded model")
	}
	if m.Checkpoint, err = checkpoint.Open(path); err != nil {
		return nil, err
	}
	if _, err := m.Decoder(); err != nil {
		return nil, err
	}
	m.Name = cmp.Or(m.Config().Name, nameOf(m.Path()))
	if f.Adapter == "" {
		return m, nil
	}
	base, err := llm.AdapterBase(m.Checkpoint)
	if err == nil {
		m.Adapter, err = lora.Open(f.Adapter, base)
	}
	if err != nil {
		return nil, errors.Wrap(err, "-lora")
	}
	return m, nil
}

func (c Console) resolve(ctx context.Context, model string) (string, error) {
	bar := c.NewProgress("downloading")
	defer bar.Clear()
	path, err := hub.Resolve(ctx, model, hub.Options{Log: c.Err, Progress: func(done, total int64) { bar.Update(int(done), int(total)) }})
	if err != nil && ctx.Err() != nil {
		return "", errors.New("interrupted while downloading, which the next run resumes")
	}
	return path, err
}

// unpackGopherMoE puts the embedded model in a file, for experts to stream from.
func (m *Model) unpackGopherMoE() (path string, err error) {
	if m.unpacked, err = os.MkdirTemp("", "sluice-"); err != nil {
		return "", err
	}
	path = filepath.Join(m.unpacked, "gopher-moe.gguf")
	return path, os.WriteFile(path, gopherMoE, 0o600)
}

// FileName names the model by its path alone, which a user can foresee.
func (m *Model) FileName() string {
	path, _ := filepath.Abs(m.Path()) // it may be "."
	return strings.TrimSuffix(nameOf(cmp.Or(path, m.Path())), ".gguf")
}

// nameOf names a model by its path. The hub's cache keeps one in
// models--OWNER--NAME/snapshots/HASH.
func nameOf(path string) string {
	if repo, ok := strings.CutPrefix(filepath.Base(filepath.Join(path, "..", "..")), "models--"); ok {
		return strings.Replace(repo, "--", "/", 1)
	}
	return filepath.Base(path)
}

// Close closes the checkpoint and the adapter.
func (m *Model) Close() (err error) {
	if m.Checkpoint != nil {
		err = m.Checkpoint.Close()
	}
	if m.Adapter != nil {
		err = cmp.Or(err, m.Adapter.Close())
	}
	return cmp.Or(err, os.RemoveAll(m.unpacked))
}

// Options returns how the flags say to load the model. Its context is -ctx or else wanted, within the
// model's own.
func (m *Model) Options(wanted int) llm.Options {
	tokens := cmp.Or(m.flags.context, wanted)
	if most := m.Config().Context; most > 0 && m.flags.Given("ctx") && m.flags.context == 0 {
		tokens = most
	} else if most > 0 {
		tokens = min(tokens, most)
	}
	opts := llm.Options{Context: tokens}
	if m.Adapter != nil {
		opts.Adapters = m.Adapter.Adapters
	}
	return opts
}
