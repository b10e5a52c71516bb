package tokenizer

import (
	"encoding/json"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/textfile"
)

// tokenizerJSON is tokenizer.json. Its decoder follows from the rest.
type tokenizerJSON struct {
	Added         []addedJSON `json:"added_tokens"`
	Normalizer    *stageJSON  `json:"normalizer"`
	PreTokenizer  *stageJSON  `json:"pre_tokenizer"`
	PostProcessor *stageJSON  `json:"post_processor"`
	Model         modelJSON   `json:"model"`
}

type modelJSON struct {
	Type          string            `json:"type"`
	Vocab         map[string]idJSON `json:"vocab"`
	Merges        []mergeJSON       `json:"merges"`
	ByteFallback  bool              `json:"byte_fallback"`
	IgnoreMerges  bool              `json:"ignore_merges"`
	SubwordPrefix string            `json:"continuing_subword_prefix"`
	WordSuffix    string            `json:"end_of_word_suffix"`
}

type addedJSON struct {
	ID         idJSON `json:"id"`
	Content    string `json:"content"`
	Special    bool   `json:"special"`
	Normalized bool   `json:"normalized"`
	SingleWord bool   `json:"single_word"`
	LStrip     bool   `json:"lstrip"`
	RStrip     bool   `json:"rstrip"`
}

func readTokenizerJSON(path string) (*spec, error) {
	var file tokenizerJSON
	err := textfile.ReadJSON(path, maxTokenizerBytes, &file)
	if wrong := new(json.UnmarshalTypeError); errors.As(err, &wrong) && wrong.Field == "model.vocab" && wrong.Value == "array" {
		file.Model.Type = "Unigram" // older files do not name their model
	}
	switch kind := file.Model.Type; {
	case kind != "" && kind != "BPE": // first, as its fields may have other types
		return nil, errors.Wrapf(ErrUnsupported, "%s: model %.40q", tokenizerFile, kind)
	case err != nil:
		return nil, err
	}
	s, err := file.spec()
	return s, errors.Wrap(err, tokenizerFile)
}

func (f *tokenizerJSON) spec() (*spec, error) {
	model := &f.Model
	switch {
	case len(model.Vocab) == 0:
		return nil, errors.New("model.vocab is missing or empty")
	case model.SubwordPrefix != "" || model.WordSuffix != "":
		return nil, errors.Wrap(ErrUnsupported, "BPE with continuing_subword_prefix or end_of_word_suffix")
	}
	s := &spec{merges: make([][2]string, len(model.Merges)), ignoreMerges: model.IgnoreMerges}
	for rank, m := range model.Merges {
		s.merges[rank] = m
	}
	for token, id := range model.Vocab {
		if err := s.grow(int(id), token); err != nil {
			return nil, err
		}
		if other := s.tokens[id]; other != "" {
			return nil, errors.Errorf("tokens %.40q and %.40q both have id %d", min(other, token), max(other, token), id)
		}
		s.tokens[id] = token
	}
	if err := f.addStages(s); err != nil {
		return nil, err
	}
	if !s.byteLevel && !model.ByteFallback {
		return nil, errors.Wrap(ErrUnsupported, "BPE with neither ByteLevel nor byte_fallback")
	}
	for _, a := range f.Added {
		if err := s.addToken(int(a.ID), a); err != nil {
			return nil, err
		}
	}
	return s, nil
}

func (s *spec) addToken(id int, a addedJSON) error {
	s.added = append(s.added, addedToken{
		id: id, text: a.Content, special: a.Special, normalized: a.Normalized,
		singleWord: a.SingleWord, stripLeft: a.LStrip, stripRight: a.RStrip,
	})
	return s.grow(id, a.Content)
}

// grow makes room for a token.
func (s *spec) grow(id int, token string) error {
	if id < 0 || id >= maxTokens {
		return errors.Errorf("token %.40q has id %d, outside the limits of 0 to %d", token, id, maxTokens-1)
	}
	if id >= len(s.tokens) {
		s.tokens = append(s.tokens, make([]string, id+1-len(s.tokens))...)
	}
	return nil
}
