package train

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/internal/saved"
)

// partialPrefix starts the name of a file that is being written.
const partialPrefix = ".partial-save-"

// A folder is where a save goes. Its configuration is written before any tensors. All that
// changes from step to step is in one file, so that one rename takes it from a whole save to the next.
type folder struct {
	disk fileSystem
	dir  string
}

func (f folder) path(name string) string { return filepath.Join(f.dir, name) }

func (s *Store) saveTo(f folder, c *contents) error {
	names, err := f.open()
	if err != nil {
		return err
	}
	version, err := s.checkConfig(f, names)
	if err == nil && slices.Contains(names, tensorsFile) {
		err = s.checkPredecessor(f)
	}
	if err != nil {
		return err
	}
	for _, name := range names {
		if strings.HasPrefix(name, partialPrefix) { // left by a process that was killed
			if err := f.disk.Remove(f.path(name)); err != nil {
				return errors.WithStack(err)
			}
		}
	}
	if version == 0 {
		if err := cmp.Or(f.writeConfig(s.config), f.sync("..")); err != nil {
			return err
		}
	}
	if err := f.replace(tensorsFile, c.write); err != nil || version == 0 || version == saved.Version {
		return err
	}
	return f.writeConfig(s.config) // last, so that a failed save leaves an older format as it was
}

func (f folder) writeConfig(config saved.Config) error {
	return f.replace(configFile, func(w file) error {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(config)
	})
}

// open makes the folder if need be, and lists it.
func (f folder) open() (names []string, err error) {
	if err := f.disk.MkdirAll(f.dir); err != nil {
		return nil, errors.WithStack(err)
	}
	entries, err := f.disk.ReadDir(f.dir)
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names, errors.WithStack(err)
}

// replace gives a name new contents, whole or not at all, and durably.
func (f folder) replace(name string, write func(file) error) error {
	partial := f.path(partialPrefix + rand.Text())
	w, err := f.disk.Open(partial, os.O_RDWR|os.O_CREATE|os.O_EXCL)
	if err != nil {
		return errors.WithStack(err)
	}
	if err = write(w); err == nil {
		err = w.Sync()
	}
	if err = cmp.Or(err, w.Close()); err == nil {
		err = f.disk.Rename(partial, f.path(name))
	}
	if err != nil {
		_ = f.disk.Remove(partial) // or else the next save does
		return errors.WithStack(err)
	}
	return f.sync(".")
}

// sync makes the names in a directory durable.
func (f folder) sync(dir string) error { return errors.WithStack(f.disk.SyncDir(f.path(dir))) }

// checkConfig refuses a folder in which a save would replace or hide another model. It returns the
// version of the folder's configuration, or zero if there is none.
func (s *Store) checkConfig(f folder, names []string) (version int, err error) {
	if !slices.Contains(names, configFile) {
		for _, name := range names {
			if ext := strings.ToLower(filepath.Ext(name)); ext == ".gguf" || name == tensorsFile {
				return 0, errors.Errorf("the folder holds another model, %s", name)
			}
		}
		return 0, nil
	}
	config, err := readConfig(f.disk, f.dir)
	version, config.Version = config.Version, s.config.Version
	if err == nil && !reflect.DeepEqual(config, s.config) {
		err = errors.New("the folder holds a save of another model")
	}
	return version, err
}

// checkPredecessor refuses to replace any tensors but this run's, of this step or an earlier one.
func (s *Store) checkPredecessor(f folder) error {
	last, err := openSnapshot(f.disk, f.path(tensorsFile))
	if err != nil {
		return err
	}
	defer last.Close()
	switch {
	case slices.ContainsFunc(s.sources, func(source fs.FileInfo) bool { return os.SameFile(source, last.info) }):
		return errors.New("the folder holds the checkpoint that the experts came from")
	case last.step > s.Steps():
		return errors.Errorf("the folder holds the later step %d: resume that, or remove it", last.step)
	}
	run, err := last.run()
	if err == nil && run != s.run {
		err = errors.Errorf("the folder holds step %d of another run: resume that, remove it, or save elsewhere", last.step)
	}
	return err
}

// protect notes the file that a source reads. Only a save could be mistaken for a predecessor, and
// that has all its experts in one file.
func (s *Store) protect(source moe.Source) error {
	inFile, ok := source.(moe.FileSource)
	if !ok {
		return nil
	}
	f, _ := inFile.Extent(0, moe.Up)
	if f == nil {
		return nil
	}
	info, err := f.Stat()
	s.sources = append(s.sources, info)
	return errors.WithStack(err)
}
