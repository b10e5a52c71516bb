// Package engine generates text with a language model, for any number of goroutines at once.
//
// An [Engine] steps all its requests together, so that they share each expert that is loaded. Requests
// join between steps, long prompts are read in chunks between others' tokens, and what a prompt has in
// common with an earlier one is not read again. A request with a seed gets the same tokens whatever else is
// running or cached.
//
// One goroutine runs the steps, and does little else. All that can be slow is done by the goroutine that
// ranges over a reply: decoding, parsing, hooks, and any choice that takes all the logits.
package engine

import (
	"cmp"
	"context"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

var (
	// ErrInvalid is matched by the error for a prompt or settings that the engine cannot take.
	ErrInvalid = errors.New("invalid request")
	// ErrTooLong is matched, as is ErrInvalid, by the error for a prompt that exceeds the context.
	ErrTooLong = errors.Wrap(ErrInvalid, "the prompt is too long")
)

// The defaults of Options.
const (
	DefaultContext = 8192
	DefaultBatch   = 8
	DefaultPause   = 250 * time.Millisecond

	typicalTokens = 1024 // of a request
)

// Options tunes an engine. The zero value is sound.
type Options struct {
	// Model says how to load the model. Its Context, within the model's own, is also the most tokens
	// that a prompt and its reply may have together.
	Model llm.Options
	// Batch is the most requests that run at once. Others wait, in the order in which they came.
	Batch int
	// KVMemory is the bytes that running requests and the prefix cache share. By default it holds one
	// whole context, and 1,024 tokens for each other request of a batch.
	KVMemory int
	// Pause is how long a reply should wait at most while another's prompt is read.
	Pause time.Duration
}

// An Engine is a loaded model and the requests that it serves. It is safe for concurrent use.
type Engine struct {
	files     *Files
	rt        *ops.Runtime
	scheduler *scheduler

	stop    context.CancelCauseFunc
	stopped context.Context // ends, with the reason as its cause, once all sequences are freed
	owned   []io.Closer     // what Open opened, in order
	close   sync.Once
}

// Open loads a GGUF or a Hugging Face folder on a runtime of its own. ctx governs only the loading.
func Open(ctx context.Context, path string, opts Options, runtime ...ops.Option) (e *Engine, err error) {
	var owned []io.Closer
	defer func() {
		if err != nil {
			_ = closeAll(owned) // the first error is the one to report
		} else {
			e.owned = owned
		}
	}()
	ckpt, err := checkpoint.Open(path)
	if err != nil {
		return nil, err
	}
	owned = append(owned, ckpt)
	files, err := Inspect(ckpt)
	if err != nil {
		return nil, err
	}
	rt, err := ops.NewRuntime(runtime...)
	if err != nil {
		return nil, err
	}
	owned = append(owned, rt)
	return New(ctx, rt, files, opts)
}

// New is [Open] for a runtime and a checkpoint that the caller closes, after the engine.
func New(ctx context.Context, rt *ops.Runtime, files *Files, opts Options) (*Engine, error) {
	s, err := load(ctx, rt, files.ckpt, opts)
	if err != nil {
		return nil, err
	}
	return start(rt, files, s), nil
}

func load(ctx context.Context, rt *ops.Runtime, ckpt *checkpoint.Checkpoint, opts Options) (*scheduler, error) {
	if opts.Model.Context < 0 || opts.Batch < 0 || opts.KVMemory < 0 || opts.Pause < 0 {
		return nil, errors.New("the engine's context, batch, KV memory and pause cannot be negative")
	}
	size, err := llm.MeasureKV(rt, ckpt)
	if err != nil {
		return nil, err
	}
	opts.Model.Context = min(cmp.Or(opts.Model.Context, DefaultContext), ckpt.Config().Context)
	opts.Batch, opts.Pause = cmp.Or(opts.Batch, DefaultBatch), cmp.Or(opts.Pause, DefaultPause)
	whole := size.Bytes(opts.Model.Context)
	opts.KVMemory = cmp.Or(opts.KVMemory, whole+(opts.Batch-1)*size.Bytes(min(typicalTokens, opts.Model.Context)))
	if opts.KVMemory < whole {
		return nil, errors.Errorf("%d bytes of KV memory cannot hold a context of %d tokens, which takes %d",
			opts.KVMemory, opts.Model.Context, whole)
	}
	rt.Reserve(opts.KVMemory - whole) // loading reserves the rest
	model, err := llm.LoadContext(ctx, rt, ckpt, opts.Model)
	if err != nil {
		return nil, err
	}
	first, err := model.NewSequence() // builds the graph
	if err != nil {
		return nil, err
	}
	return newScheduler(model, size, opts, rt.Info().Kind == device.CPU), first.Close()
}

func start(rt *ops.Runtime, files *Files, s *scheduler) *Engine {
	running, stop := context.WithCancelCause(context.Background())
	stopped, announce := context.WithCancelCause(context.Background())
	go func() { announce(s.run(running)) }()
	return &Engine{files: files, rt: rt, scheduler: s, stop: stop, stopped: stopped}
}

// Files returns what the model's files say.
func (e *Engine) Files() *Files { return e.files }

// Context returns the most tokens that a prompt and its reply may have together.
func (e *Engine) Context() int { return e.scheduler.context }

// Vocabulary returns how many token ids there are.
func (e *Engine) Vocabulary() int { return e.scheduler.model.Vocabulary() }

// Done returns a channel that is closed once the engine has stopped, because it was closed or its device
// was lost.
func (e *Engine) Done() <-chan struct{} { return e.stopped.Done() }

// Err returns why the engine has stopped, which matches [device.ErrClosed] or
// [device.ErrContextPoisoned], or nil if it has not.
func (e *Engine) Err() error { return context.Cause(e.stopped) }

// Close fails the requests that are left, and frees their memory and whatever [Open] opened.
func (e *Engine) Close() (err error) {
	e.close.Do(func() {
		e.stop(errors.Wrap(device.ErrClosed, "the engine is closed"))
		<-e.Done()
		err = closeAll(e.owned)
	})
	return err
}

func closeAll(closers []io.Closer) (err error) {
	for _, c := range slices.Backward(closers) {
		err = cmp.Or(err, c.Close())
	}
	return err
}
