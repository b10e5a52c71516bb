package train

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/moe/internal/saved"
)

// The names in a save, all promised by its version. docs/training.md describes them.
const (
	configFile  = "config.json"
	tensorsFile = "model.safetensors"

	densePrefix = "dense."
	stepCount   = "steps" // a kind of state, as are the moments

	versionKey, stepKey, optimizerKey = "format_version", "step", "optimizer"
)

func stateName(kind, owner string) string { return "optimizer." + kind + "." + owner }

func encodeProgress(step int, r rule) (map[string]string, error) {
	optimizer, err := json.Marshal(r)
	return map[string]string{
		versionKey: strconv.Itoa(saved.Version), stepKey: strconv.Itoa(step), optimizerKey: string(optimizer),
	}, errors.WithStack(err)
}

// A snapshot is an open file of saved tensors.
type snapshot struct {
	file
	info    fs.FileInfo
	step    int
	rule    rule
	tensors []safetensors.Tensor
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
	h, err := safetensors.Read(s, s.info.Size())
	if err != nil {
		return err
	}
	version, _ := strconv.Atoi(h.Metadata[versionKey])
	if err := saved.CheckVersion(version); err != nil {
		return err
	}
	if s.step, err = strconv.Atoi(h.Metadata[stepKey]); err != nil || s.step < 0 {
		return errors.Errorf("its step is %.64q, which is not a count", h.Metadata[stepKey])
	}
	left := s.info.Size()
	for _, t := range h.Tensors {
		if left -= t.Size(); left < 0 {
			return errors.New("its tensors overlap")
		}
	}
	s.tensors = h.Tensors
	return errors.Wrap(json.Unmarshal([]byte(h.Metadata[optimizerKey]), &s.rule), "its optimiser")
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
