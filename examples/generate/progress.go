package main

import (
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// patience is how long work may take before it gets a bar.
const patience = 300 * time.Millisecond

func isTerminal[T any](stream T) bool {
	file, ok := any(stream).(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// A progress is a bar that shows only on a terminal, and leaves nothing behind.
// It is decoration, so errors in drawing it are dropped.
type progress struct {
	terminal io.Writer // nil if there is none
	label    string
	started  time.Time
	bar      *progressbar.ProgressBar
}

func (s *session) newProgress(label string) *progress {
	p := &progress{label: label, started: time.Now()}
	if isTerminal(s.err) && !s.json {
		p.terminal = s.err
	}
	return p
}

func (p *progress) update(done, total int) {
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

func (p *progress) clear() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}
