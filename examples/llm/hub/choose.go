package hub

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/safetensors"
)

// A listing is one revision of a model.
type listing struct {
	Commit string `json:"commit"`
	Files  []file `json:"files"`
}

// A file is known by its name alone, until it has a hash.
type file struct {
	Name string `json:"name"` // with slashes
	Hash string `json:"hash,omitempty"`
	Size int64  `json:"size,omitempty"`
}

// A selection is the files that make up one model. The weights come last.
type selection struct {
	files []file
	entry string // the first GGUF shard, or empty for the folder
}

// A reader returns the start of a file, up to limit bytes.
type reader func(f file, limit int64) ([]byte, error)

const (
	configName  = "config.json"
	weightsName = "model.safetensors"
	indexName   = "model.safetensors.index.json"
)

// companions are the files beside safetensors that are read if they are there.
var companions = []string{
	configName, "generation_config.json", "tokenizer.json", "tiktoken.model", "tokenizer_config.json",
	"special_tokens_map.json", "chat_template.jinja", "hadamard_packing.json",
}

// choose selects a quantisation or, if none is named, the safetensors or else the only GGUF.
func choose(files []file, quant string, read reader) (s selection, err error) {
	byName := map[string]file{}
	for _, f := range files {
		byName[f.Name] = f
	}
	has := func(name string) bool { return byName[name].Name != "" }
	var names []string
	if quant == "" && has(configName) && (has(weightsName) || has(indexName)) {
		names = slices.DeleteFunc(slices.Clone(companions), func(name string) bool { return !has(name) })
		if has(weightsName) {
			names = append(names, weightsName)
		} else if names, err = appendShards(names, byName[indexName], read); err != nil {
			return s, err
		}
	} else if names, err = chooseGGUF(slices.Sorted(maps.Keys(byName)), quant); err != nil {
		return s, err
	} else {
		s.entry = names[0]
	}
	for _, name := range names {
		if !fs.ValidPath(name) || strings.Contains(name, `\`) || !filepath.IsLocal(name) {
			return s, errors.Errorf("the file %.200q would lie outside the cache", name)
		} else if !has(name) {
			return s, errors.Errorf("the shard %.200q is missing", name)
		}
		s.files = append(s.files, byName[name])
	}
	return s, nil
}

func appendShards(names []string, index file, read reader) ([]string, error) {
	data, err := read(index, safetensors.MaxIndexBytes)
	if err != nil {
		return nil, err
	}
	var listed safetensors.Index
	if err := json.Unmarshal(data, &listed); err != nil {
		return nil, errors.Wrap(err, index.Name)
	} else if len(listed.Homes) == 0 {
		return nil, errors.Errorf("%s names no weights", index.Name)
	}
	return append(append(names, index.Name), listed.Shards()...), nil
}

var (
	ggufPattern  = regexp.MustCompile(`(?i)^(.*?)(?:-\d{5}(-of-(\d{5})))?(\.gguf)$`)
	quantPattern = regexp.MustCompile(`(?i)(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)\w*)`)
	// sidePattern matches what is published beside a model: a vision projector, an importance matrix or a draft model.
	sidePattern = regexp.MustCompile(`(?i)mmproj|(?:^|/)(?:imatrix|mtp|eagle3|dflash)[-_.][^/]*$|[-_.]imatrix\.gguf$`)
)

// A variant is a GGUF model, in one file or in shards.
type variant struct {
	stem, quant string
	shards      []string
}

func variants(names []string) (all []variant) {
	for _, name := range names {
		parts := ggufPattern.FindStringSubmatch(name)
		if parts == nil || sidePattern.MatchString(name) && !isQuantised(name) {
			continue
		}
		v := variant{stem: parts[1], quant: parts[1], shards: []string{name}}
		if found := quantPattern.FindAllStringSubmatch(v.stem, -1); found != nil {
			v.quant = found[len(found)-1][1]
		}
		if count, _ := strconv.Atoi(parts[3]); count > 0 {
			if len(all) > 0 && all[len(all)-1].stem == v.stem && len(all[len(all)-1].shards) == count {
				continue // another of its shards
			}
			v.shards = make([]string, count)
			for i := range v.shards {
				v.shards[i] = fmt.Sprintf("%s-%05d%s%s", v.stem, i+1, parts[2], parts[4])
			}
		}
		all = append(all, v)
	}
	return all
}

// isQuantised tells a model that was made with an importance matrix from the matrix.
func isQuantised(name string) bool {
	return strings.Contains(strings.ToLower(name), "imatrix") && quantPattern.MatchString(name)
}

// chooseGGUF returns the shards of the variant that quant names: by its quantisation or by its file.
func chooseGGUF(names []string, quant string) ([]string, error) {
	all := variants(names)
	if len(all) == 0 && quant != "" {
		return nil, fmt.Errorf("%w: it has no GGUF files; for safetensors, leave out :%s", ErrNotFound, quant)
	} else if len(all) == 0 {
		return nil, fmt.Errorf("%w: it has neither GGUF files nor %s with %s", ErrNotFound, configName, weightsName)
	}
	for _, want := range []string{quant, "UD-" + quant} { // Unsloth's prefix may be left out
		fits := slices.DeleteFunc(slices.Clone(all), func(v variant) bool {
			names := []string{"", v.quant, v.stem, v.shards[0], path.Base(v.stem), path.Base(v.shards[0])}
			return !slices.ContainsFunc(names, func(name string) bool { return strings.EqualFold(name, want) })
		})
		if len(fits) == 1 {
			return fits[0].shards, nil
		} else if len(fits) > 1 {
			return nil, fmt.Errorf("%w, after a colon: %s", ErrAmbiguous, choices(fits))
		}
	}
	return nil, fmt.Errorf("%w: its quantisations are %s", ErrNotFound, choices(all))
}

// choices lists variants by their quantisation or, where they share that, by their first file.
func choices(all []variant) string {
	count := map[string]int{}
	for _, v := range all {
		count[strings.ToUpper(v.quant)]++
	}
	names := make([]string, len(all))
	for i, v := range all {
		if names[i] = v.quant; count[strings.ToUpper(v.quant)] > 1 {
			names[i] = v.shards[0]
		}
	}
	slices.Sort(names)
	return printable(strings.Join(names, ", "))
}
