package train

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe/internal/saved"
)

// The names in a save, all promised by its version. docs/store.md describes them.
const (
	configFile  = "config.json"
	tensorsFile = "model.safetensors"

	stepCount = "steps" // a kind of state, as are the moments

	runKey, stepKey, optimizerKey, noteKey = "run", "step", "optimizer", "note"
)

func stateName(kind, owner string) string { return saved.StatePrefix + kind + "." + owner }

func encodeProgress(run string, step int, r rule) (map[string]string, error) {
	optimizer, err := json.Marshal(r)
	return map[string]string{runKey: run, stepKey: strconv.Itoa(step), optimizerKey: string(optimizer)}, errors.WithStack(err)
}

// A snapshot is an open file of saved tensors.
type snapshot struct {
	file
	info    fs.FileInfo
	step    int
	rule    rule
	tensors *saved.Tensors
}

// openSnapshot reads the header of the file at path. Unless it fails, the caller closes the result.
func openSnapshot(d fileSystem, path string) (*snapshot, error) {
	f, err := d.Open(path, os.O_RDONLY)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	s := &snapshot{file: f}
	if err := s.readHeader(); err != nil {
		f.Close()
		return nil, errors.Wrap(err, path)
	}
	return s, nil
}

func (s *snapshot) readHeader() (err error) {
	if s.info, err = s.Stat(); err != nil {
		return errors.WithStack(err)
	}
	if s.tensors, err = saved.ReadTensors(s, s.info.Size()); err != nil {
		return err
	}
	metadata := s.tensors.Metadata
	if s.step, err = strconv.Atoi(metadata[stepKey]); err != nil || s.step < 0 {
		return errors.Errorf("its step is %.64q, which is not a count", metadata[stepKey])
	}
	return errors.Wrap(json.Unmarshal([]byte(metadata[optimizerKey]), &s.rule), "its optimiser")
}

// run returns the identity of the run that the snapshot is from. Version 1 has none, so there a run
// is whatever goes on from these very bytes.
func (s *snapshot) run() (string, error) {
	if run := s.tensors.Metadata[runKey]; run != "" {
		return run, nil
	}
	digest := sha256.New()
	_, err := io.Copy(digest, io.NewSectionReader(s, 0, s.info.Size()))
	return hex.EncodeToString(digest.Sum(nil)[:16]), errors.WithStack(err)
}

func readConfig(d fileSystem, dir string) (saved.Config, error) {
	path := filepath.Join(dir, configFile)
	f, err := d.Open(path, os.O_RDONLY)
	if err != nil {
		return saved.Config{}, errors.WithStack(err)
	}
	defer f.Close()
	config, err := saved.Read(f)
	return config, errors.Wrap(err, path)
}
