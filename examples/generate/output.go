package main

import (
	"cmp"
	"crypto/rand"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/pkg/errors"
)

// An output is written under another name, and takes the place of the last result only once it is
// complete. A pipe or a device, which holds no result, is written directly.
type output struct {
	*os.File
	flag   string
	target string // empty if the file is written directly
}

// createOutputs opens the files of -logits and -trace.
func (s *session) createOutputs() (err error) {
	if s.logits != "" && s.trace != "" && sameFile(s.logits, s.trace) {
		return errors.New("-logits and -trace name the same file")
	}
	if s.logitsFile, err = s.create("-logits", s.logits); err == nil {
		s.traceFile, err = s.create("-trace", s.trace)
	}
	return err
}

func (s *session) create(flag, path string) (*output, error) {
	if path == "" {
		return nil, nil
	}
	if s.promptFile != "" && sameFile(path, s.promptFile) {
		return nil, errors.Errorf("%s: refusing to overwrite %s, which is the -prompt-file", flag, path)
	}
	if s.belongsToAModel(path) {
		return nil, errors.Errorf("%s: refusing to overwrite %s, which may be part of a model", flag, path)
	}
	o := &output{flag: flag}
	if err := o.open(path); err != nil {
		return nil, errors.Wrap(&fs.PathError{Op: "open", Path: path, Err: cmp.Or(errors.Unwrap(err), err)}, flag)
	}
	return o, nil
}

func (o *output) open(path string) (err error) {
	old, errOld := os.Stat(path)
	if errOld == nil { // it must be ours to write, even if it is then replaced instead
		if o.File, err = os.OpenFile(path, os.O_WRONLY, 0); err != nil || !old.Mode().IsRegular() {
			return err
		}
		o.Close()
	} else if !errors.Is(errOld, fs.ErrNotExist) {
		return errOld
	}
	o.target = resolve(path)
	draft := filepath.Join(filepath.Dir(o.target), ".generate-"+rand.Text())
	if o.File, err = os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666); err == nil && errOld == nil {
		_ = o.Chmod(old.Mode().Perm()) // some file systems have no modes
	}
	return err
}

// finishOutputs closes the outputs. They replace the last results if keep is set and all were written.
func finishOutputs(keep bool, outputs ...*output) (err error) {
	outputs = slices.DeleteFunc(outputs, func(o *output) bool { return o == nil })
	for _, o := range outputs {
		if keep && o.target != "" {
			err = cmp.Or(err, errors.Wrap(o.Sync(), o.flag))
		}
		err = cmp.Or(err, errors.Wrap(o.Close(), o.flag))
	}
	for _, o := range outputs {
		if o.target == "" {
			continue
		}
		if keep && err == nil {
			err = errors.Wrap(os.Rename(o.Name(), o.target), o.flag)
		}
		_ = os.Remove(o.Name()) // unless it was renamed
	}
	return err
}

// Names of a model's files: those that tell wherever they lie, and those that do only in its folder.
var (
	modelFile = regexp.MustCompile(`(?i)\.(gguf|safetensors|json|jinja)$`)
	sideFile  = regexp.MustCompile(modelFile.String() + `|\.(model|tiktoken|pth?|py|md|ya?ml)$|^(pytorch_model|adapter_model|training_args).*\.bin$` +
		`|^(merges|vocab)\.txt$|^(license|notice|readme|modelfile|params|template|\.gitattributes)(\.txt)?$|^sha256-`)
)

// belongsToAModel reports whether path leads to a file of the open model, to one that it would read
// from now on, or to what looks like a file of another.
func (s *session) belongsToAModel(path string) bool {
	if info, err := os.Stat(path); err == nil && info.Size() > 0 && (modelFile.MatchString(path) || modelFile.MatchString(resolve(path))) {
		return true
	}
	dir := s.ckpt.Path()
	if info, err := os.Stat(dir); err == nil && !info.IsDir() {
		dir, _ = filepath.Split(dir)
	} else if dir += string(filepath.Separator); modelFile.MatchString(resolve(path)) && sameFile(filepath.Dir(resolve(path)), dir) {
		return true
	}
	files := s.ckpt.Files()
	entries, _ := os.ReadDir(cmp.Or(dir, ".")) // a GGUF may be readable where its folder is not
	for _, entry := range entries {
		if sideFile.MatchString(entry.Name()) {
			files = append(files, dir+entry.Name())
		}
	}
	return slices.ContainsFunc(files, func(file string) bool { return sameFile(file, path) })
}

// sameFile reports whether two paths lead to one file, or would once it is created.
func sameFile(a, b string) bool {
	first, errFirst := os.Stat(a)
	second, errSecond := os.Stat(b)
	if errFirst == nil && errSecond == nil {
		return os.SameFile(first, second)
	}
	return resolve(a) == resolve(b)
}

// resolve returns the absolute path of the file that writing to path would reach, or create.
func resolve(path string) string {
	const maxLinks = 40
	if wd, err := os.Getwd(); err == nil && !filepath.IsAbs(path) {
		path = wd + string(filepath.Separator) + path // Join would take .. before the links
	}
	for range maxLinks {
		dir, name := filepath.Split(path)
		dir, err := filepath.EvalSymlinks(dir)
		if err != nil {
			break
		}
		link, err := os.Readlink(path)
		if err != nil {
			return filepath.Join(dir, name)
		}
		if path = link; !filepath.IsAbs(link) {
			path = dir + string(filepath.Separator) + link
		}
	}
	return path
}
