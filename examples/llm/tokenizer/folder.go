package tokenizer

import (
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/textfile"
)

const tokenizerFile, templateFile = "tokenizer.json", "chat_template.jinja"

// Limits on tokenizer.json, about twice the largest published one, and on each of the other files.
const maxTokenizerBytes, maxFileBytes = 64 << 20, 4 << 20

// readFolder reads a Hugging Face folder. Only tokenizer.json must be there, or else Kimi's files.
func readFolder(dir string) (*spec, error) {
	var config configJSON
	for _, name := range []string{"special_tokens_map.json", "tokenizer_config.json"} {
		if err := readOptionalJSON(dir, name, &config); err != nil {
			return nil, err
		}
	}
	s, err := readTokenizerJSON(filepath.Join(dir, tokenizerFile))
	if _, absent := os.Stat(filepath.Join(dir, tiktokenFile)); errors.Is(err, fs.ErrNotExist) && absent == nil {
		s, err = readTiktoken(dir, config.Class)
	}
	if err != nil {
		return nil, err
	}
	if s.ends, err = readFolderEnds(dir); err != nil {
		return nil, err
	}
	if err := config.apply(s); err != nil {
		return nil, errors.Wrap(err, "tokenizer_config.json")
	}
	return s, s.readTemplate(dir)
}

func readFolderEnds(dir string) ([]int, error) {
	var ends []int
	for _, name := range []string{"generation_config.json", "config.json"} {
		var config struct {
			EOS  oneOrMany[idJSON] `json:"eos_token_id"`
			Text struct {
				EOS oneOrMany[idJSON] `json:"eos_token_id"`
			} `json:"text_config"`
		}
		if err := readOptionalJSON(dir, name, &config); err != nil {
			return nil, err
		}
		for _, id := range slices.Concat(config.EOS, config.Text.EOS) {
			ends = append(ends, int(id))
		}
	}
	return ends, nil
}

func readOptionalJSON[T any](dir, name string, into *T) error {
	if err := textfile.ReadConfig(filepath.Join(dir, name), maxFileBytes, into); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// readTemplate takes the template that has a file of its own, if there is one.
func (s *spec) readTemplate(dir string) error {
	source, err := textfile.Read(filepath.Join(dir, templateFile), maxFileBytes)
	if errors.Is(err, fs.ErrNotExist) {
		var config struct {
			Type string `json:"model_type"`
		}
		err = readOptionalJSON(dir, "config.json", &config)
		s.template.ModelType = config.Type
		return err
	}
	s.template.Source = string(source)
	return err
}

// configJSON is tokenizer_config.json. Its add_bos_token is not read: as in
// transformers 5, the post-processor in tokenizer.json decides.
type configJSON struct {
	Class      string               `json:"tokenizer_class"`
	BOS        tokenName            `json:"bos_token"`
	EOS        tokenName            `json:"eos_token"`
	Unknown    tokenName            `json:"unk_token"`
	Pad        tokenName            `json:"pad_token"`
	Additional []tokenName          `json:"additional_special_tokens"`
	Added      map[string]addedJSON `json:"added_tokens_decoder"`
	Templates  oneOrMany[namedText] `json:"chat_template"`
}

func (c *configJSON) apply(s *spec) error {
	if err := c.addMissing(s); err != nil {
		return err
	}
	s.template.Tokens = map[string]string{}
	special := map[string]bool{}
	for key, name := range map[string]tokenName{"bos_token": c.BOS, "eos_token": c.EOS, "unk_token": c.Unknown, "pad_token": c.Pad} {
		if name != "" {
			s.template.Tokens[key], special[string(name)] = string(name), true
		}
	}
	for _, name := range c.Additional {
		special[string(name)] = name != ""
	}
	s.markSpecial(special)
	for _, a := range s.added {
		if c.EOS != "" && a.text == string(c.EOS) {
			s.ends = append(s.ends, a.id)
		}
	}
	for _, t := range c.Templates {
		if t.Name == "default" {
			s.template.Source = t.Template
		}
	}
	return nil
}

// addMissing adds the tokens that tokenizer.json does not list.
func (c *configJSON) addMissing(s *spec) error {
	known := map[int]bool{}
	for _, a := range s.added {
		known[a.id] = true
	}
	for _, key := range slices.Sorted(maps.Keys(c.Added)) {
		id, err := strconv.Atoi(key)
		if err != nil {
			return errors.Errorf("added_tokens_decoder has the key %.40q, which is no id", key)
		}
		if !known[id] {
			if err := s.addToken(id, c.Added[key]); err != nil {
				return err
			}
		}
	}
	return nil
}

// markSpecial makes special tokens of those that are named and exist.
func (s *spec) markSpecial(names map[string]bool) {
	for i, a := range s.added {
		s.added[i].special = a.special || names[a.text]
		delete(names, a.text)
	}
	for id := 0; id < len(s.tokens) && len(names) > 0; id++ {
		if text := s.tokens[id]; names[text] {
			s.added = append(s.added, addedToken{id: id, text: text, special: true})
		}
	}
}
