package tokenizer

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

// A scheme is what tokenizer.json spells out and a GGUF only names.
type scheme struct {
	patterns     []string
	nfc          bool
	ignoreMerges bool
	addsBOS      bool // unless the file says otherwise
}

var (
	glmScheme  = scheme{patterns: []string{cl100kPattern}, ignoreMerges: true}
	neoXScheme = scheme{patterns: []string{gpt2Pattern}, nfc: true}
	codeScheme = scheme{patterns: []string{digitPattern, gpt2Pattern}}
)

// schemes holds the byte-level schemes by their name in tokenizer.ggml.pre.
var schemes = map[string]scheme{
	"qwen2":       {patterns: []string{qwen2Pattern}, nfc: true},
	"qwen35":      {patterns: []string{qwen35Pattern}, nfc: true},
	"gpt-4o":      {patterns: []string{o200kPattern}, ignoreMerges: true},
	"glm4":        glmScheme,
	"chatglm-bpe": glmScheme,
	"olmo":        neoXScheme,
	"mpt":         neoXScheme,
	"refact":      codeScheme,
	"starcoder":   codeScheme,
	"smollm":      codeScheme,
	"gpt-2":       {patterns: []string{gpt2Pattern}},
	"dbrx":        {patterns: []string{cl100kPattern}},
	"llama-bpe":   {patterns: []string{cl100kPattern}, ignoreMerges: true, addsBOS: true},
}
