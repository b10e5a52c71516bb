package bench_test

import (
	"bytes"
	"cmp"
	"context"
	"flag"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/bench/internal/replay"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/sample"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

var (
	traceFlag  = flag.String("trace", "", "the routing trace to replay (default: one recorded from gopher-moe)")
	fullFlag   = flag.Bool("full", false, "give the replay model the shapes of Qwen3-30B-A3B")
	widthFlag  = flag.Int("width", 0, "the width of the replay model's experts (default 768)")
	dirFlag    = flag.String("dir", "", "where to write the replay model (default: the temporary directory)")
	modelFlag  = flag.String("model", "", "a replay model to use, instead of writing one")
	tokensFlag = flag.Int("tokens", 300, "the most tokens to decode")
)

// modelDir holds the replay model once that is written. TestMain removes it.
var modelDir string

// replayModel returns the path of the model that the flags ask for.
var replayModel = sync.OnceValues(func() (path string, err error) {
	if *modelFlag != "" {
		if *traceFlag != "" || *fullFlag || *widthFlag != 0 || *dirFlag != "" {
			return "", errors.New("-model is already written, so -trace, -full, -width and -dir cannot apply")
		}
		return *modelFlag, nil
	}
	var trace []byte
	if *traceFlag != "" {
		trace, err = os.ReadFile(*traceFlag)
	} else {
		trace, err = recordGopherMoE(*tokensFlag)
	}
	if err != nil {
		return "", err
	}
	shape := replay.Small
	if *fullFlag {
		shape = replay.Full
	}
	shape.Width = cmp.Or(*widthFlag, shape.Width)
	if modelDir, err = os.MkdirTemp(*dirFlag, "sluice-bench-"); err != nil {
		return "", err
	}
	path = filepath.Join(modelDir, "replay.gguf")
	return path, replay.Create(path, bytes.NewReader(trace), shape)
})

// recordGopherMoE returns the routing of some text that gopher-moe writes. It samples, because
// greedy text soon repeats itself, and runs on the CPU, so that every device replays one trace.
func recordGopherMoE(tokens int) ([]byte, error) {
	var trace bytes.Buffer
	s, err := openSession("../examples/internal/cli/gopher-moe.gguf", llm.Options{}, ops.DeviceName("cpu"), ops.TraceTo(&trace, "gopher-moe"))
	if err != nil {
		return nil, err
	}
	s.sampler, err = sample.New(sample.Config{Temperature: 0.8, TopP: 1, Seed: 1})
	for i, id := 0, 0; i < min(tokens, s.model.Context()) && err == nil; i++ {
		id, err = s.next(id)
	}
	err = cmp.Or(err, s.close())
	return trace.Bytes(), err
}

// A session is a model that has just been loaded on a runtime of its own, and an empty sequence.
type session struct {
	rt      *ops.Runtime
	model   *llm.Model
	seq     *llm.Sequence
	sampler *sample.Sampler
	closers []func() error
}

func openSession(path string, loading llm.Options, opts ...ops.Option) (_ *session, err error) {
	s := new(session)
	defer func() {
		if err != nil {
			s.close()
		}
	}()
	ckpt, err := checkpoint.Open(path)
	if err != nil {
		return nil, err
	}
	s.closers = append(s.closers, ckpt.Close)
	if s.rt, err = ops.NewRuntime(opts...); err != nil {
		return nil, err
	}
	s.closers = append(s.closers, s.rt.Close)
	if s.model, err = llm.Load(s.rt, ckpt, loading); err != nil {
		return nil, err
	}
	if s.seq, err = s.model.NewSequence(); err != nil {
		return nil, err
	}
	s.closers = append(s.closers, s.seq.Close)
	s.sampler, err = sample.New(sample.Config{})
	return s, err
}

// openReplay loads the replay model on the best device.
func openReplay(tb testing.TB, opts ...ops.Option) *session {
	return openReplayAs(tb, llm.Options{}, opts...)
}

func openReplayAs(tb testing.TB, loading llm.Options, opts ...ops.Option) *session {
	path, err := replayModel()
	check(tb, err)
	s, err := openSession(path, loading, append(opts, ops.Device(dev))...)
	check(tb, err)
	tb.Cleanup(func() { check(tb, s.close()) })
	return s
}

// close may be called again.
func (s *session) close() (err error) {
	for _, f := range slices.Backward(s.closers) {
		err = cmp.Or(err, f())
	}
	*s = session{}
	return err
}

// next reads ids and chooses the token after them.
func (s *session) next(ids ...int) (int, error) {
	if k := s.sampler.Needs(); len(ids) == 1 && k <= ops.MaxTopK {
		best, err := s.seq.Decode(context.Background(), ids[0], k)
		if err != nil {
			return 0, err
		}
		return s.sampler.NextOf(best)
	}
	logits, err := s.seq.Append(context.Background(), ids)
	if err != nil {
		return 0, err
	}
	return s.sampler.Next(logits)
}

// replayed chooses the token after id, and reports whether the trace has ended there.
func (s *session) replayed(tb testing.TB, id int) (ended bool) {
	next, err := s.next(id)
	check(tb, err)
	return traceEnds(tb, id, next)
}

func traceEnds(tb testing.TB, id, next int) bool {
	if next != 0 && next != id+1 {
		tb.Fatalf("id %d came after %d: this is not a replay model, or it has strayed from its trace", next, id)
	}
	return next == 0
}

func TestTheDefaultModelRoutesAsGopherMoEDid(t *testing.T) {
	const tokens = 24
	original, err := recordGopherMoE(tokens)
	path := filepath.Join(t.TempDir(), "replay.gguf")
	check(t, err, replay.Create(path, bytes.NewReader(original), replay.Small))

	var again bytes.Buffer
	s, err := openSession(path, llm.Options{}, ops.Device(dev), ops.ExpertShare(0.25), ops.TraceTo(&again, "gopher-moe"))
	check(t, err)
	defer s.close()
	for id := range tokens {
		if ended := s.replayed(t, id); ended != (id == tokens-1) {
			t.Fatalf("after id %d of %d, the trace has ended: %v", id, tokens, ended)
		}
	}
	check(t, s.close())
	if !bytes.Equal(again.Bytes(), original) {
		t.Error("the replay model's trace differs from gopher-moe's")
	}
}
