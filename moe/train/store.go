package train

import (
	"cmp"
	"crypto/rand"
	"io/fs"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/internal/saved"
)

// A Store holds layers whose routed experts learn, or adapters, with their gradients and their optimiser's
// state. It is safe for concurrent use: runs share it, and a step waits for them.
type Store struct {
	disk     fileSystem
	work     workFile
	config   saved.Config
	run      string // the identity that New gave the run, which its saves pass on
	layers   []*layer
	adapters []adapter
	sources  []fs.FileInfo // the files that New read, which no save may replace
	gate     *gate
	steps    atomic.Int64

	mu    sync.Mutex // comes before the gate
	rule  rule
	note  string
	dense map[string]*history
	err   error // why the store is of no more use
}

var errClosed = errors.Wrap(fs.ErrClosed, "the store")

// New returns a store with a float32 copy of the layers, which may have any weight types. It never
// writes to their sources, and has no more need of them.
//
// The copy lives in an unnamed file in dir, or if that is empty, in os.TempDir. For each weight the
// file has 4 bytes, 4 more for its gradient, and 4 for each value of the optimiser's state.
func New(dir string, optimizer Optimizer, layers ...moe.Layer) (*Store, error) {
	return newOn(osDisk{}, dir, optimizer, layers...)
}

func newOn(d fileSystem, dir string, optimizer Optimizer, layers ...moe.Layer) (*Store, error) {
	if optimizer == nil || len(layers) == 0 {
		return nil, errors.New("a store needs an optimiser and at least one layer")
	}
	for i, l := range layers {
		if err := l.Validate(); err != nil {
			return nil, errors.Wrapf(err, "layer %d", i)
		}
	}
	s, err := plan(d, saved.Describe(layers), optimizer.rule())
	if err != nil {
		return nil, err
	}
	s.run = rand.Text()
	return s.start(dir, func() error {
		for i, l := range layers {
			if err := cmp.Or(s.layers[i].fill(l), s.protect(l.Source)); err != nil {
				return errors.Wrapf(err, "layer %d", i)
			}
		}
		return nil
	})
}

// plan returns a store whose arrays are placed, in a file that does not exist yet.
func plan(d fileSystem, config saved.Config, r rule) (*Store, error) {
	forms, err := config.Blueprints()
	names, namesErr := config.AdapterNames()
	if err = cmp.Or(err, namesErr, r.validate()); err != nil {
		return nil, err
	}
	config.Version = saved.Version // whatever it was read as
	s := &Store{disk: d, config: config, gate: newGate(), rule: r, dense: map[string]*history{}}
	for _, form := range forms {
		s.placeLayer(form)
	}
	for _, name := range names {
		s.placeAdapter(name, config.Adapters[name])
	}
	return s, nil
}

// start creates the working file, and calls fill.
func (s *Store) start(dir string, fill func() error) (*Store, error) {
	err := s.work.create(s.disk, dir)
	if err == nil {
		err = fill()
	}
	if err != nil {
		_ = s.work.close() // the first error is the one to report
		return nil, err
	}
	for _, e := range s.trainable {
		e.start()
	}
	return s, nil
}

// trainable yields the experts of each layer that has any, and each adapter, with what to call them.
func (s *Store) trainable(yield func(string, *experts) bool) {
	for i, l := range s.layers {
		if l.routed != nil && !yield("layer "+strconv.Itoa(i), l.routed) {
			return
		}
	}
	for _, a := range s.adapters {
		if !yield(a.name, a.experts) {
			return
		}
	}
}

// Layers describes the store's layers, for a runtime to load. Close the runtime before the store.
func (s *Store) Layers() []moe.Layer {
	layers := make([]moe.Layer, len(s.layers))
	for i, l := range s.layers {
		layers[i] = l.describe()
	}
	return layers
}

// Router returns a copy of the weight of layer i's own router, of shape (experts, hidden), for
// training as a node. When a tensor of its Name is saved, it becomes the saved layer's router.
func (s *Store) Router(i int) (Tensor, error) {
	if i < 0 || i >= len(s.layers) || s.layers[i].router.Values == nil {
		return Tensor{}, errors.Errorf("layer %d of %d has no router weight", i, len(s.layers))
	}
	t := s.layers[i].router
	return Tensor{Name: t.Name, Shape: slices.Clone(t.Shape), Values: slices.Clone(t.Values)}, nil
}

// Steps returns how many steps have been taken, including those before a save that was resumed.
func (s *Store) Steps() int { return int(s.steps.Load()) }

// SetNote has the saves to come keep a text, such as how far the run has come in its data.
func (s *Store) SetNote(note string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.note = note
}

// Note returns the text of [Store.SetNote], or that of the save that was resumed.
func (s *Store) Note() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.note
}

// SetRate sets the learning rate of the steps to come.
func (s *Store) SetRate(rate float64) error { return s.setRule(func(r *rule) { r.Rate = rate }) }

// SetClipNorm sets the [Optimizer]'s ClipNorm for the steps to come, as for a run that was resumed.
func (s *Store) SetClipNorm(norm float64) error {
	return s.setRule(func(r *rule) { r.ClipNorm = norm })
}

func (s *Store) setRule(change func(*rule)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.rule
	change(&r)
	if err := cmp.Or(s.err, r.validate()); err != nil {
		return err
	}
	s.rule = r
	return nil
}

// Discard drops the gradients gathered since the last step, and zeroes those of the given tensors.
// Call it after a run that failed or was cancelled, and repeat the step's batches, or after a step
// that was refused.
func (s *Store) Discard(dense ...Tensor) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gate.exclude()
	defer s.gate.admit(s.err)
	s.discard(dense)
}

func (s *Store) discard(dense []Tensor) {
	for _, e := range s.trainable {
		e.discard()
	}
	for _, t := range dense {
		clear(t.Grad)
		clear(t.Grad64)
	}
}

// Close waits for the runs in flight, and deletes the working file with whatever was not saved.
// Using the store or its layers is then an error that matches fs.ErrClosed.
func (s *Store) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if errors.Is(s.err, errClosed) {
		return nil
	}
	s.gate.exclude()
	s.err = errClosed
	defer s.gate.admit(s.err)
	return s.work.close()
}
