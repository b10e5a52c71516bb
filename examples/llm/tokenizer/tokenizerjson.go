package tokenizer

import (
	"github.com/pkg/errors"
)

// tokenizerJSON is tokenizer.json. Its decoder follows from the rest.
type tokenizerJSON struct {
	Added         []addedJSON     `json:"added_tokens"`
	Normalizer    *stageJSON      `json:"normalizer"`
	PreTokenizer  *stageJSON      `json:"pre_tokenizer"`
	PostProcessor *stageJSON      `json:"post_processor"`
	Model         once[modelJSON] `json:"model"`
}

type modelJSON struct {
	Type          string           `json:"type"`
	Vocab         once[vocabJSON]  `json:"vocab"`
	Merges        once[mergesJSON] `json:"merges"`
	ByteFallback  bool             `json:"byte_fallback"`
	IgnoreMerges  bool             `json:"ignore_merges"`
	SubwordPrefix string           `json:"continuing_subword_prefix"`
	WordSuffix    string           `json:"end_of_word_suffix"`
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

func parseTokenizerJSON(text []byte) (*spec, error) {
	var file tokenizerJSON
	err := decodeJSON(tokenizerFile, text, &file)
	switch kind := file.Model.value.Type; {
	case kind != "" && kind != "BPE": // first, as its fields may have other types
		return nil, errors.Wrapf(ErrUnsupported, "%s: model %.40q", tokenizerFile, kind)
	case err != nil:
		return nil, err
	}
	s, err := file.spec()
	return s, errors.Wrap(err, tokenizerFile)
}

func (f *tokenizerJSON) spec() (*spec, error) {
	model := &f.Model.value
	switch {
	case len(model.Vocab.value) == 0:
		return nil, errors.New("model.vocab is missing, empty or not an object")
	case model.SubwordPrefix != "" || model.WordSuffix != "":
		return nil, errors.Wrap(ErrUnsupported, "BPE with continuing_subword_prefix or end_of_word_suffix")
	}
	s := &spec{tokens: model.Vocab.value, distinct: true, merges: model.Merges.value, ignoreMerges: model.IgnoreMerges}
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
	return grow(&s.tokens, id, a.Content)
}
