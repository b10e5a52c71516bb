package hub

import (
	"cmp"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe/checkpoint"
)

// headerBytes hold the settings, vocabulary and tensor list of any published GGUF, and any config.json.
const headerBytes = 24 << 20

// checkConfig refuses safetensors whose config.json names what cannot be run.
func checkConfig(config file, read reader) error {
	data, err := read(config, headerBytes)
	if err != nil {
		return err
	}
	return checkSupport(configName, func(dir string) error {
		const noTensors = "\x02\x00\x00\x00\x00\x00\x00\x00{}"
		return cmp.Or(os.WriteFile(filepath.Join(dir, configName), data, 0o600), os.WriteFile(filepath.Join(dir, weightsName), []byte(noTensors), 0o600))
	})
}

// checkHeader does the same for a GGUF, from the start of its first shard.
func checkHeader(first file, read reader) error {
	data, err := read(first, headerBytes)
	if err != nil {
		return err
	}
	name := path.Base(first.Name)
	return checkSupport(name, func(dir string) error {
		// A file with a hole in place of its weights takes no room.
		return cmp.Or(os.WriteFile(filepath.Join(dir, name), data, 0o600), os.Truncate(filepath.Join(dir, name), first.Size))
	})
}

// checkSupport opens a model without its weights. That fails in any case, and only the reason matters.
func checkSupport(name string, write func(dir string) error) error {
	dir, err := os.MkdirTemp("", "sluice-")
	if err != nil {
		return nil // then loading will tell
	}
	defer os.RemoveAll(dir)
	if write(dir) != nil {
		return nil
	}
	c, err := checkpoint.Open(filepath.Join(dir, name))
	if err == nil {
		return c.Close()
	} else if !errors.Is(err, checkpoint.ErrUnsupported) {
		return nil
	}
	return unsupported(strings.NewReplacer(dir+string(filepath.Separator), "", dir+": ", "").Replace(err.Error()))
}

// unsupported is the error of package checkpoint, less the path of the copy that it opened.
type unsupported string

func (u unsupported) Error() string { return string(u) }
func (u unsupported) Unwrap() error { return checkpoint.ErrUnsupported }
