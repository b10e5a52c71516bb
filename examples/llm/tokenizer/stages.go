package tokenizer

import (
	"slices"
	"strings"

	"github.com/dlclark/regexp2/v2"
	"github.com/pkg/errors"
	"golang.org/x/text/unicode/norm"
)

// Limits on the stages of one kind, and on the pattern of one stage.
const (
	maxStages       = 16
	maxPatternBytes = 1 << 14
)

// stageJSON is any normaliser, pre-tokenizer or post-processor in tokenizer.json.
type stageJSON struct {
	Type string `json:"type"`

	Normalizers   []*stageJSON `json:"normalizers"`
	PreTokenizers []*stageJSON `json:"pretokenizers"`
	Processors    []*stageJSON `json:"processors"`

	Pattern  struct{ String, Regex string } `json:"pattern"`
	Content  string                         `json:"content"`
	Prepend  string                         `json:"prepend"`
	Behavior string                         `json:"behavior"`
	Invert   bool                           `json:"invert"`

	IndividualDigits bool   `json:"individual_digits"`
	AddPrefixSpace   *bool  `json:"add_prefix_space"`
	UseRegex         *bool  `json:"use_regex"`
	Replacement      string `json:"replacement"`
	PrependScheme    string `json:"prepend_scheme"`
	Split            *bool  `json:"split"`

	Single        []pieceJSON `json:"single"`
	SpecialTokens map[string]struct {
		IDs []idJSON `json:"ids"`
	} `json:"special_tokens"`
}

// pieceJSON is a part of a post-processor's template: a special token, or else the text.
type pieceJSON struct {
	SpecialToken *struct {
		ID string `json:"id"`
	}
}

// unlessFalse reads an option that is on by default.
func unlessFalse(option *bool) bool { return option == nil || *option }

// flatten lists the stages of nested sequences in order.
func (st *stageJSON) flatten(stages []*stageJSON) []*stageJSON {
	if st == nil {
		return stages
	}
	if st.Type != "Sequence" {
		return append(stages, st)
	}
	for _, inner := range slices.Concat(st.Normalizers, st.PreTokenizers, st.Processors) {
		stages = inner.flatten(stages)
	}
	return stages
}

func (f *tokenizerJSON) addStages(s *spec) error {
	for _, kind := range []struct {
		stage *stageJSON
		add   func(*stageJSON) error
	}{{f.Normalizer, s.addNormalizer}, {f.PreTokenizer, s.addPreTokenizer}, {f.PostProcessor, s.addPostProcessor}} {
		stages := kind.stage.flatten(nil)
		if len(stages) > maxStages {
			return errors.Errorf("a sequence of %d stages exceeds the limit of %d", len(stages), maxStages)
		}
		for _, st := range stages {
			if err := kind.add(st); err != nil {
				return err
			}
		}
	}
	return nil
}

var unicodeForms = map[string]norm.Form{"NFC": norm.NFC, "NFD": norm.NFD, "NFKC": norm.NFKC, "NFKD": norm.NFKD}

func (s *spec) addNormalizer(st *stageJSON) error {
	const mark = string(spaceMark)
	var normalize func(string) string
	switch form, isForm := unicodeForms[st.Type]; {
	case isForm:
		normalize = unicodeForm(form)
	case st.Type == "Prepend" && st.Prepend == mark:
		s.addsSpace = true
		normalize = func(text string) string { return mark + text }
	case st.Type == "Replace" && st.Pattern.String == " " && st.Content == mark:
		normalize = strings.NewReplacer(" ", mark).Replace
	default:
		return errors.Wrapf(ErrUnsupported, "normalizer %.40q", st.Type)
	}
	s.normalizers = append(s.normalizers, normalize)
	return nil
}

func (s *spec) addPreTokenizer(st *stageJSON) error {
	if s.byteLevel { // it would see the bytes' spelling, and we split the bytes
		return errors.Wrapf(ErrUnsupported, "pre-tokenizer %.40q after ByteLevel", st.Type)
	}
	switch st.Type {
	case "Split":
		return s.addSplit(st)
	case "Metaspace":
		return s.addMetaspace(st)
	case "Digits":
		if st.IndividualDigits {
			return s.addPattern(digitPattern)
		}
		return s.addPattern(digitPattern + "+")
	case "ByteLevel":
		s.byteLevel = true
		if st.AddPrefixSpace != nil && *st.AddPrefixSpace {
			s.addSpacing(" ", prefixAlways)
		}
		if unlessFalse(st.UseRegex) {
			return s.addPattern(gpt2Pattern)
		}
		return nil
	}
	return errors.Wrapf(ErrUnsupported, "pre-tokenizer %.40q", st.Type)
}

func (s *spec) addSplit(st *stageJSON) error {
	// "Remove all but the matches" is how some files isolate with a pattern that
	// matches everything. Should it not, the rest is kept all the same.
	isolated := st.Behavior == "Isolated" || st.Behavior == "Removed" && st.Invert
	if !isolated && (st.Behavior != "MergedWithPrevious" || st.Invert) {
		return errors.Wrapf(ErrUnsupported, "Split with behavior %.40q", st.Behavior)
	}
	pattern := st.Pattern.Regex + regexp2.Escape(st.Pattern.String)
	if pattern == "" || len(pattern) > maxPatternBytes {
		return errors.Errorf("a Split pattern of %d bytes is outside the limits of 1 to %d", len(pattern), maxPatternBytes)
	}
	return s.addCuts(pattern, isolated)
}

var prependSchemes = map[string]prefixRule{"": prefixAlways, "always": prefixAlways, "first": prefixFirst, "never": prefixNever}

func (s *spec) addMetaspace(st *stageJSON) error {
	const mark = string(spaceMark)
	prefix, ok := prependSchemes[st.PrependScheme]
	if !ok || st.Replacement != mark {
		return errors.Wrapf(ErrUnsupported, "Metaspace with replacement %.40q and prepend_scheme %.40q", st.Replacement, st.PrependScheme)
	}
	if !unlessFalse(st.AddPrefixSpace) {
		prefix = prefixNever
	}
	s.addSpacing(mark, prefix)
	if unlessFalse(st.Split) {
		return s.addPattern(mark + "[^" + mark + "]*")
	}
	return nil
}

// addPostProcessor takes the tokens that go before a text. Those that go after
// it are left out, since a prompt is there to be continued.
func (s *spec) addPostProcessor(st *stageJSON) error {
	if st.Type == "ByteLevel" { // only moves offsets
		return nil
	}
	if st.Type != "TemplateProcessing" {
		return errors.Wrapf(ErrUnsupported, "post-processor %.40q", st.Type)
	}
	for _, part := range st.Single {
		if part.SpecialToken == nil {
			break
		}
		ids := st.SpecialTokens[part.SpecialToken.ID].IDs
		if len(ids) == 0 || len(s.start)+len(ids) > maxStages {
			return errors.Errorf("the post-processor must start a text with 1 to %d ids, and %.40q has %d", maxStages, part.SpecialToken.ID, len(ids))
		}
		for _, id := range ids {
			s.start = append(s.start, int(id))
		}
	}
	return nil
}
