package tokenizer

import "golang.org/x/text/unicode/norm"

// Pieces that several patterns share.
const (
	contraction = `(?i:'s|'t|'re|'ve|'m|'ll|'d)`
	wordOpener  = `[^\r\n\p{L}\p{N}]?`
	upper       = `[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`
	lower       = `[\p{Ll}\p{Lm}\p{Lo}\p{M}]`
	whiteSpace  = `\s*[\r\n]+|\s+(?!\S)|\s+`
)

// The patterns by which the model families split text into words.
const (
	digitPattern  = `\p{N}`
	gpt2Pattern   = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
	qwen2Pattern  = contraction + `|` + wordOpener + `\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|` + whiteSpace
	qwen35Pattern = contraction + `|` + wordOpener + `[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|` + whiteSpace
	cl100kPattern = contraction + `|` + wordOpener + `\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|` + whiteSpace
	o200kPattern  = wordOpener + upper + `*` + lower + `+` + contraction + `?|` +
		wordOpener + upper + `+` + lower + `*` + contraction + `?|` +
		`\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|` + whiteSpace
)

// Kimi's pattern is o200k's with Chinese set apart.
const (
	kimiUpper   = `[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]`
	kimiLower   = `[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]`
	kimiPattern = `\p{Han}+|` + wordOpener + kimiUpper + `*` + kimiLower + `+` + contraction + `?|` +
		wordOpener + kimiUpper + `+` + kimiLower + `*` + contraction + `?|` +
		`\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|` + whiteSpace
)

// DeepSeek splits by several patterns in turn.
var (
	deepSeek2Patterns = []string{
		`[\r\n]`, `\s?[` + deepSeek2Letters + `]+`, `\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+`,
		`\s+$`, `[\u0800-\u9fa5\uac00-\ud7ff]+`, digitPattern,
	}
	deepSeek3Patterns = []string{
		`\p{N}{1,3}`, `[\u3040-\u30ff\u4e00-\u9fa5]+`,
		`[!-/:-@\[-\x60{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|` + whiteSpace,
	}
)

// deepSeek2Letters are most of the letters that have a case.
const deepSeek2Letters = "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377" +
	"\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5" +
	"\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d" +
	"\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4" +
	"\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d" +
	"\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4" +
	"\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06" +
	"\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2" +
	"\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"

// A scheme is what tokenizer.json spells out and a GGUF only names.
type scheme struct {
	patterns     []string
	nfc          bool
	ignoreMerges bool
	addsBOS      bool // unless the file says otherwise
	needsBOS     bool // whatever it says: the first GGUFs of Gemma 4 have it wrong
}

func (s *spec) addScheme(named scheme) error {
	s.byteLevel, s.ignoreMerges = true, named.ignoreMerges
	if named.nfc {
		s.normalizers = append(s.normalizers, unicodeForm(norm.NFC))
	}
	for _, pattern := range named.patterns {
		if err := s.addPattern(pattern); err != nil {
			return err
		}
	}
	return nil
}

var (
	kimiScheme = scheme{patterns: []string{kimiPattern}, ignoreMerges: true}
	glmScheme  = scheme{patterns: []string{cl100kPattern}, ignoreMerges: true}
	neoXScheme = scheme{patterns: []string{gpt2Pattern}, nfc: true}
	codeScheme = scheme{patterns: []string{digitPattern, gpt2Pattern}}
)

// schemes holds the byte-level schemes by their name in tokenizer.ggml.pre.
var schemes = map[string]scheme{
	"qwen2":        {patterns: []string{qwen2Pattern}, nfc: true},
	"qwen35":       {patterns: []string{qwen35Pattern}, nfc: true},
	"gpt-4o":       {patterns: []string{o200kPattern}, ignoreMerges: true},
	"minimax-m2":   {patterns: []string{o200kPattern}, nfc: true},
	"deepseek-llm": {patterns: deepSeek2Patterns},
	"deepseek-v3":  {patterns: deepSeek3Patterns},
	"joyai-llm":    {patterns: deepSeek3Patterns}, // as DeepSeek-V4's GGUFs call it
	"kimi-k2":      kimiScheme,
	"glm4":         glmScheme,
	"glm5":         glmScheme,
	"chatglm-bpe":  glmScheme,
	"olmo":         neoXScheme,
	"mpt":          neoXScheme,
	"refact":       codeScheme,
	"starcoder":    codeScheme,
	"smollm":       codeScheme,
	"gpt-2":        {patterns: []string{gpt2Pattern}},
	"dbrx":         {patterns: []string{cl100kPattern}},
	"llama-bpe":    {patterns: []string{cl100kPattern}, ignoreMerges: true, addsBOS: true},
}
