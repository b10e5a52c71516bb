package tokenizer

import (
	"cmp"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
)

const ggml = "tokenizer.ggml."

// The values of tokenizer.ggml.token_type that are not ordinary tokens.
const (
	typeUnknown     = 2
	typeControl     = 3
	typeUserDefined = 4
	typeUnused      = 5
)

func readGGUF(path string) (*spec, error) {
	header, err := gguf.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return parseMetadata(header.Metadata)
}

func readGGUFEnds(path string) ([]int, error) {
	header, err := gguf.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return declaredEnds(header.Metadata)
}

func declaredEnds(m gguf.Metadata) (ends []int, err error) {
	for _, key := range []string{"eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id"} {
		ids, err := optional(m.Ints, ggml+key, nil)
		if err != nil {
			return nil, err
		}
		ends = append(ends, ids...)
	}
	return ends, nil
}

// optional reads a key that may be absent, but not of the wrong type.
func optional[T any](get func(string) (T, error), key string, absent T) (T, error) {
	value, err := get(key)
	if errors.Is(err, gguf.ErrNoKey) {
		return absent, nil
	}
	return value, err
}

func parseMetadata(m gguf.Metadata) (*spec, error) {
	model, err := m.String(ggml + "model")
	if err != nil {
		return nil, err
	}
	if name, _ := m.String(ggml + "pre"); model == "llama" && name == "gemma4" {
		model = name // as Ollama writes it, with scores that are only the ids
	}
	var s spec
	var named scheme
	switch model {
	case "gpt2":
		named, err = s.readByteLevel(m)
	case "llama":
		named, err = scheme{addsBOS: true}, s.readSentencePiece(m)
	case "gemma4": // SentencePiece's spelling, with a list of merges
		s.addSpacing(string(spaceMark), prefixNever)
		named, err = scheme{needsBOS: true}, s.readMerges(m)
	default:
		err = errors.Wrapf(ErrUnsupported, "%smodel %.40q", ggml, model)
	}
	if err != nil {
		return nil, err
	}
	if err := s.readTokens(m); err != nil {
		return nil, err
	}
	return &s, s.readRoles(m, named)
}

func (s *spec) readByteLevel(m gguf.Metadata) (scheme, error) {
	name, err := m.String(ggml + "pre")
	if architecture, _ := m.String("general.architecture"); architecture == "gptoss" && (name == "" || name == "default") {
		name, err = "gpt-4o", nil // Ollama knows the scheme from the architecture, and records none
	}
	if err != nil {
		return scheme{}, err
	}
	named, ok := schemes[name]
	if !ok {
		return scheme{}, errors.Wrapf(ErrUnsupported, "%spre %.40q", ggml, name)
	}
	if named.nfc, err = optional(m.Bool, ggml+"normalizer.nfc", named.nfc); err != nil {
		return scheme{}, err
	}
	return named, cmp.Or(s.addScheme(named), s.readMerges(m))
}

func (s *spec) readMerges(m gguf.Metadata) error {
	lines, err := m.Strings(ggml + "merges")
	if err != nil {
		return err
	}
	s.merges = make([][2]string, len(lines))
	for rank, line := range lines {
		left, right, ok := strings.Cut(line, " ")
		if !ok {
			return errors.Errorf("merge %d, %.40q, is not two tokens", rank, line)
		}
		s.merges[rank] = [2]string{left, right}
	}
	return nil
}

func (s *spec) readSentencePiece(m gguf.Metadata) error {
	scores, err := m.Floats(ggml + "scores")
	if err != nil {
		return err
	}
	s.scores = make([]float32, len(scores))
	for id, score := range scores {
		s.scores[id] = float32(score)
	}
	prefixed, err := optional(m.Bool, ggml+"add_space_prefix", true)
	prefix := prefixSentencePiece
	if !prefixed {
		prefix = prefixNever
	}
	s.addSpacing(string(spaceMark), prefix)
	return err
}

func (s *spec) readTokens(m gguf.Metadata) (err error) {
	if s.tokens, err = m.Strings(ggml + "tokens"); err != nil {
		return err
	}
	types, err := optional(m.Ints, ggml+"token_type", nil)
	if err != nil {
		return err
	}
	if types != nil && len(types) != len(s.tokens) {
		return errors.Errorf("%d token types for %d tokens", len(types), len(s.tokens))
	}
	s.fillers = map[int]bool{}
	for id, kind := range types {
		switch kind {
		case typeUnused:
			s.fillers[id] = true
		case typeUnknown, typeControl, typeUserDefined:
			a := addedToken{id: id, text: s.tokens[id], special: kind != typeUserDefined}
			a.normalized = !a.isControl() // not recorded; this is how the published models have it
			s.added = append(s.added, a)
		}
	}
	return nil
}

// templateTokens gives the key of each token that a chat template may name.
var templateTokens = map[string]string{
	"bos_token": "bos_token_id", "eos_token": "eos_token_id", "unk_token": "unknown_token_id", "pad_token": "padding_token_id",
}

func (s *spec) readRoles(m gguf.Metadata, named scheme) (err error) {
	if s.ends, err = declaredEnds(m); err != nil {
		return err
	}
	s.template.Tokens = map[string]string{}
	for name, key := range templateTokens {
		id, err := optional(m.Int, ggml+key, noToken)
		if err != nil {
			return err
		}
		if id >= 0 && id < len(s.tokens) {
			s.template.Tokens[name] = s.tokens[id]
		}
	}
	bos, errBOS := optional(m.Int, ggml+"bos_token_id", noToken)
	addsBOS, errAdds := optional(m.Bool, ggml+"add_bos_token", named.addsBOS && bos != noToken)
	if addsBOS || named.needsBOS && bos != noToken {
		s.start = []int{bos}
	}
	s.template.Source, err = optional(m.String, "tokenizer.chat_template", "")
	return cmp.Or(errBOS, errAdds, err)
}
