package checkpoint

import (
	"cmp"
	"math"

	"github.com/pkg/errors"
)

// A key names one setting in both formats: in a normalised config.json, and after the
// architecture's name in a GGUF. It is empty for a format that does not store the setting.
type key struct{ hub, gguf string }

// The keys that several families share.
var (
	hiddenSize       = key{"hidden_size", "embedding_length"}
	layerCount       = key{"num_hidden_layers", "block_count"}
	predictionLayers = key{gguf: "nextn_predict_layers"}
	contextLength    = key{"max_position_embeddings", "context_length"}
	vocabularySize   = key{"vocab_size", "vocab_size"}

	headCount   = key{"num_attention_heads", "attention.head_count"}
	kvHeadCount = key{"num_key_value_heads", "attention.head_count_kv"}

	expertCount = key{"num_experts", "expert_count"}
	topK        = key{"num_experts_per_tok", "expert_used_count"}
	normalize   = key{"norm_topk_prob", "expert_weights_norm"}
	denseWidth  = key{"intermediate_size", "feed_forward_length"}
	expertWidth = key{"moe_intermediate_size", "expert_feed_forward_length"}
	sharedWidth = key{"shared_expert_intermediate_size", "expert_shared_feed_forward_length"}
	activation  = key{"hidden_act", "hidden_activation"}

	slidingWindow = key{"sliding_window", "attention.sliding_window"}
	tiedOutput    = key{hub: "tie_word_embeddings"}
)

// values is what a config.json and a GGUF's metadata have in common.
type values interface {
	Has(key string) bool
	Float(key string) (float64, error)
	Bool(key string) (bool, error)
	String(key string) (string, error)
	Ints(key string) ([]int, error) // takes one integer for a list of one
	Strings(key string) ([]string, error)
}

// settings reads values by [key], and keeps the first error. A value that is bad reads as its
// fallback, or as 1 if it has none, so that code can run on and look at err once.
type settings struct {
	values values
	arch   string          // empty for a config.json
	asked  map[string]bool // the keys of a GGUF that were looked for
	err    error
}

// reader returns a copy to read from, with no error and nothing asked yet.
func (s *settings) reader() *settings {
	return &settings{values: s.values, arch: s.arch, asked: map[string]bool{}}
}

func (s *settings) isGGUF() bool { return s.arch != "" }

// name returns what to look k up by, which is empty if the format does not store it.
func (s *settings) name(k key) string {
	switch {
	case !s.isGGUF():
		return k.hub
	case k.gguf == "":
		return ""
	}
	return s.arch + "." + k.gguf
}

// spell returns k as the file has it, for errors.
func (s *settings) spell(k key) string {
	if config, ok := s.values.(object); ok {
		return config.spell(k.hub)
	}
	return s.name(k)
}

func (s *settings) has(k key) bool {
	s.asked[k.gguf] = true
	return s.name(k) != "" && s.values.Has(s.name(k))
}

// require fails if a key is absent. It is for settings that differ between the models of a family,
// where a fallback would be a guess.
func (s *settings) require(k key) {
	if !s.has(k) {
		s.fail(errors.Errorf("%s is missing, and the model cannot run without it", s.spell(k)))
	}
}

func (s *settings) fail(err error) { s.err = cmp.Or(s.err, err) }

// refuse fails because of a setting that may be right, but that Sluice cannot honour.
func refuse[T any](s *settings, k key, value T) {
	s.fail(errors.Wrapf(ErrUnsupported, "%s = %v", s.spell(k), value))
}

func get[T any](s *settings, k key, fallback T, read func(string) (T, error)) T {
	if !s.has(k) {
		return fallback
	}
	v, err := read(s.name(k))
	if err != nil {
		s.fail(err)
		return fallback
	}
	return v
}

func (s *settings) flag(k key, fallback bool) bool     { return get(s, k, fallback, s.values.Bool) }
func (s *settings) word(k key, fallback string) string { return get(s, k, fallback, s.values.String) }
func (s *settings) words(k key) []string               { return get(s, k, nil, s.values.Strings) }
func (s *settings) integers(k key) []int               { return get(s, k, nil, s.values.Ints) }

// number returns a value that is at least zero and fits a float32.
func (s *settings) number(k key, fallback float64) float64 {
	x := get(s, k, fallback, s.values.Float)
	if !(x >= 0 && x <= math.MaxFloat32) {
		s.fail(errors.Errorf("%s is %v, but must be finite and not negative", s.spell(k), x))
		return fallback
	}
	return x
}

// positive is number for a value that must not be zero.
func (s *settings) positive(k key, fallback float64) float64 {
	x := s.number(k, fallback)
	if float32(x) == 0 {
		s.fail(errors.Errorf("%s is %v, but must be positive", s.spell(k), x))
		return 1
	}
	return x
}

// required is positive for a value that must be there.
func (s *settings) required(k key) float64 {
	s.require(k)
	return s.positive(k, 1)
}

// integer returns a whole number from 0 to limit, however it is written.
func (s *settings) integer(k key, fallback, limit int) int {
	x := get(s, k, float64(fallback), s.values.Float)
	if s.has(k) && !(x >= 0 && x <= float64(limit) && x == math.Trunc(x)) {
		s.fail(errors.Errorf("%s is %v, but must be a whole number of at most %d", s.spell(k), x, limit))
		return fallback
	}
	return int(x)
}

// optionalSize returns a width or a count, or fallback if it is absent or zero.
func (s *settings) optionalSize(k key, fallback int) int {
	return cmp.Or(s.integer(k, 0, maxSize), fallback)
}

// size returns a width or a count that must be there.
func (s *settings) size(k key) int { return s.sizeUpTo(k, maxSize) }

func (s *settings) sizeUpTo(k key, limit int) int {
	n := s.integer(k, 0, limit)
	if n == 0 {
		s.fail(errors.Errorf("%s is missing or zero", s.spell(k)))
	}
	return max(n, 1)
}

// layers returns how many layers the model has. A GGUF counts its multi-token-prediction layers
// among them, which Sluice has no use for.
func (s *settings) layers() int {
	n := s.sizeUpTo(layerCount, maxLayers)
	return n - s.integer(predictionLayers, 0, n-1)
}
