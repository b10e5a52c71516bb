// Package tokenizer turns text into a model's token ids and back. It reads
// byte-level BPE and SentencePiece-style BPE from GGUF metadata or from a
// Hugging Face folder, and refuses any other scheme by name.
//
// Text passes through four stages: added tokens are cut out, what is left is
// normalised, then split into words, and each word's symbols are merged.
//
// A control token is an added token that steers the model, such as <|im_end|>
// or <think>: any that is marked special or holds punctuation. The other added
// tokens, words and runs of spaces, are ordinary text. [Tokenizer.Quote] keeps
// a user's text from becoming control tokens. A filler only pads the vocabulary,
// and stands for no text.
package tokenizer

import (
	"maps"
	"os"
	"slices"

	"github.com/pkg/errors"
)

// ErrUnsupported is matched by the error for a sound file whose scheme this
// package does not implement.
var ErrUnsupported = errors.New("unsupported tokenizer")

// A Tokenizer is immutable, and so safe for concurrent use.
type Tokenizer struct {
	pipeline
	roles
	vocab  *vocabulary
	plain  matchers
	quoted matchers
	quotes quotes
}

// roles is what a model's files say about the use of its tokens.
type roles struct {
	start    []int // put before a prompt
	ends     []int
	template Template
}

// Template is a model's chat template, unparsed.
type Template struct {
	Source string            // Jinja; empty if the model has none
	Tokens map[string]string // the variables it may use, such as bos_token
	// ModelType is that of a folder's config.json. It may tell the format of a model that has no template.
	ModelType string
}

// spec is a tokenizer as either file format describes it.
type spec struct {
	pipeline
	roles
	tokens       []string // by id, spelled as in the file
	added        []addedToken
	fillers      map[int]bool // ids that stand for no text
	merges       [][2]string  // best first
	scores       []float32    // by id; these rank the merges when there is no list
	rankedByID   bool         // or else the ids do
	byteLevel    bool         // else SentencePiece-style, with byte fallback
	ignoreMerges bool         // a word that is a token is not built by merging
}

// Open reads the tokenizer of a GGUF file (of a split model, the shard that
// holds the metadata) or of a Hugging Face folder.
func Open(path string) (*Tokenizer, error) {
	s, err := read(path, readFolder, readGGUF)
	if err != nil {
		return nil, errors.Wrapf(err, "tokenizer of %s", path)
	}
	t, err := s.build()
	return t, errors.Wrapf(err, "tokenizer of %s", path)
}

// EndTokens reads only the ids that a model declares to end its text. It
// serves callers that work in ids because [Open] refuses the model.
func EndTokens(path string) ([]int, error) {
	ends, err := read(path, readFolderEnds, readGGUFEnds)
	return idSet(ends), errors.Wrapf(err, "end tokens of %s", path)
}

func read[T any](path string, folder, file func(string) (T, error)) (T, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return folder(path)
	}
	return file(path)
}

func (s *spec) build() (*Tokenizer, error) {
	ids := make(map[string]int32, len(s.tokens))
	for id, token := range s.tokens {
		ids[token] = int32(id) // of two that are spelled alike, the later is the one to encode to
	}
	delete(ids, "")
	s.decideRoles(ids)
	if err := s.check(); err != nil {
		return nil, err
	}
	vocab, err := newVocabulary(s, ids)
	if err != nil {
		return nil, err
	}
	t := &Tokenizer{pipeline: s.pipeline, roles: s.roles, vocab: vocab, quotes: newQuotes(s.added)}
	t.plain, t.quoted = newMatchers(s.added, s.normalize)
	return t, nil
}

// Start returns the ids that the model expects before a prompt: its BOS token,
// or none. A chat template writes its own.
func (t *Tokenizer) Start() []int { return slices.Clone(t.start) }

// Ends returns the ids that end the model's text. A chat's template may add one.
func (t *Tokenizer) Ends() []int { return slices.Clone(t.ends) }

// Template returns the model's chat template.
func (t *Tokenizer) Template() Template {
	template := t.template
	template.Tokens = maps.Clone(template.Tokens)
	return template
}

// IsControl reports whether id is a control token.
func (t *Tokenizer) IsControl(id int) bool { return t.vocab.control[id] }

// Encode returns the ids of text, in which control tokens may be spelled out.
// It adds no BOS token. Invalid UTF-8 is encoded byte for byte; a byte for which
// the vocabulary has no token is an error, and is never dropped.
func (t *Tokenizer) Encode(text string) ([]int, error) {
	return t.encode(text, t.plain, func(s string) string { return s })
}

// EncodePrompt is [Tokenizer.Encode] after [Tokenizer.Start], which a text that spells it does not get twice.
func (t *Tokenizer) EncodePrompt(text string) ([]int, error) {
	ids, err := t.Encode(text)
	if err != nil {
		return nil, err
	}
	for _, id := range t.start {
		if len(ids) > 0 && ids[0] == id {
			ids = ids[1:]
		}
	}
	return slices.Concat(t.start, ids), nil
}

func (t *Tokenizer) encode(text string, m matchers, unquote func(string) string) ([]int, error) {
	enc := encoder{vocab: t.vocab}
	for outer, id := range m.raw.cut(text) {
		for inner, id := range m.normalized.cut(t.normalize(unquote(outer))) {
			words, err := t.split(inner, len(enc.ids) == 0)
			if err != nil {
				return nil, err
			}
			if err := enc.addWords(words); err != nil {
				return nil, err
			}
			enc.addToken(id)
		}
		enc.addToken(id)
	}
	return enc.ids, nil
}
