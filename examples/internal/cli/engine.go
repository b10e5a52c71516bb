package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/ops"
)

// Inspect is [engine.Inspect], which names the model's sampling settings that Sluice lacks.
func (m *Model) Inspect(con Console) (*engine.Files, error) {
	files, err := engine.Inspect(m.Checkpoint)
	if err != nil {
		return nil, err
	}
	if _, ignored := files.Sampling(); len(ignored) > 0 {
		con.Complain(errors.Errorf("sampling without the model's %s, which Sluice lacks", strings.Join(ignored, ", ")))
	}
	return files, nil
}

// Load is [engine.New] with a progress bar.
func (c Console) Load(ctx context.Context, rt *ops.Runtime, files *engine.Files, opts engine.Options) (*engine.Engine, error) {
	bar := c.NewProgress("loading")
	defer bar.Clear()
	opts.Model.Progress = bar.Update
	e, err := engine.New(ctx, rt, files, opts)
	if err != nil && ctx.Err() != nil {
		return nil, errors.New("interrupted while loading")
	} else if errors.Is(err, device.ErrOutOfMemory) {
		return nil, fmt.Errorf("%w; a smaller -ctx than %d leaves more room", err, opts.Model.Context)
	}
	return e, err
}
