package cli

import (
	"io"
	"time"

	"github.com/schollz/progressbar/v3"
)

// patience is how long work may take before it gets a bar.
const patience = 300 * time.Millisecond

// A Progress is a bar that shows only on a terminal, and leaves nothing behind.
// It is decoration, so errors in drawing it are dropped.
type Progress struct {
	terminal io.Writer // nil if there is none
	label    string
	started  time.Time
	bar      *progressbar.ProgressBar
}

// NewProgress returns a bar for work that starts now.
func (c Console) NewProgress(label string) *Progress {
	p := &Progress{label: label, started: time.Now()}
	if IsTerminal(c.Err) && !c.NoProgress {
		p.terminal = c.Err
	}
	return p
}

// Update shows how far the work has come.
func (p *Progress) Update(done, total int) {
	const steps = 1000
	if p.terminal == nil || done >= total || time.Since(p.started) < patience {
		return
	}
	if p.bar == nil {
		p.bar = progressbar.NewOptions(steps, progressbar.OptionSetWriter(p.terminal), progressbar.OptionSetDescription(p.label),
			progressbar.OptionThrottle(50*time.Millisecond), progressbar.OptionSetPredictTime(false), progressbar.OptionSetElapsedTime(false))
	}
	_ = p.bar.Set(steps * done / total)
}

// Clear takes the bar off the screen.
func (p *Progress) Clear() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}
