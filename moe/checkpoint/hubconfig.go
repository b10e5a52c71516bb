package checkpoint

import (
	"cmp"
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/pkg/errors"
)

// An object is a config.json, or a part of one. A key that holds null counts as absent.
type object map[string]entry

type entry struct {
	json.RawMessage
	spelling string // its key in the file, if that is another
	assumed  bool   // it is a default, and not from the file
}

// synonyms gives the spelling that this package reads for each that transformers also accepts.
var synonyms = [][2]string{
	{"num_local_experts", "num_experts"}, {"n_routed_experts", "num_experts"},
	{"experts_per_token", "num_experts_per_tok"}, {"top_k_experts", "num_experts_per_tok"},
	{"expert_intermediate_size", "moe_intermediate_size"},
	{"rope_theta", "rope_parameters.rope_theta"}, {"rope_parameters.type", "rope_parameters.rope_type"},
	{"partial_rotary_factor", "rope_parameters.partial_rotary_factor"},
}

// nullable lists the keys for which null means "none", where absence means the family's default.
var nullable = []string{"num_key_value_heads", "head_dim", "sliding_window"}

// normalise returns the language model's settings as one flat object: spelled one way, whichever
// version of transformers wrote them, and completed with the family's defaults.
func (o object) normalise(defaults string) (object, error) {
	var fallback object
	if err := json.Unmarshal([]byte(defaults), &fallback); err != nil {
		return nil, errors.WithStack(err)
	}
	flat := maps.Clone(o)
	text, textErr := o.child("text_config")
	for key := range text {
		if text.Has(key) || !flat.Has(key) {
			flat[key] = text[key]
		}
	}
	if tied, _ := o.Bool(tiedOutput.hub); tied {
		flat[tiedOutput.hub] = o[tiedOutput.hub]
	}
	rope, ropeErr := flat.rope()
	if rope == nil {
		rope, _ = fallback.rope()
	}
	if scaling, _ := flat.child("rope_scaling"); len(scaling) > 0 {
		flat["rope_parameters"] = flat.entry("rope_scaling")
	}
	for key, v := range rope {
		flat["rope_parameters."+key] = v
		byLayerType, _ := rope.child(key)
		for inner, v := range byLayerType {
			flat["rope_parameters."+key+"."+inner] = v
		}
	}
	flat.respell()
	fallback.respell()
	for key, v := range fallback {
		fallback[key] = entry{RawMessage: v.RawMessage, assumed: true}
	}
	flat.complete(fallback)
	return flat, cmp.Or(textErr, ropeErr)
}

// rope returns the rotary parameters. Model cards tell users to add rope_scaling for a long
// context, so that one wins, and keeps only the unscaled rotation of the other.
func (o object) rope() (object, error) {
	scaling, scalingErr := o.child("rope_scaling")
	parameters, err := o.child("rope_parameters")
	if len(scaling) == 0 {
		return parameters, cmp.Or(scalingErr, err)
	}
	scaling.complete(object{"rope_theta": parameters["rope_theta"], "partial_rotary_factor": parameters["partial_rotary_factor"]})
	return scaling, err
}

func (o object) respell() {
	for _, s := range synonyms {
		if o.Has(s[0]) && !o.Has(s[1]) {
			o[s[1]] = o.entry(s[0])
		}
	}
}

// complete gives o the values in defaults that it lacks.
func (o object) complete(defaults object) {
	for key, v := range defaults {
		if _, written := o[key]; !written || !o.Has(key) && !slices.Contains(nullable, key) {
			o[key] = v
		}
	}
}

// quantisation returns the name of the scheme that the weights were quantised by, if any.
func (o object) quantisation() string {
	config, _ := o.child("quantization_config")
	if len(config) == 0 {
		return ""
	}
	method, _ := config.String("quant_method")
	return cmp.Or(method, "an unnamed method")
}

func (o object) child(key string) (object, error) {
	if !o.Has(key) {
		return nil, nil
	}
	child, err := decode[object](o, key, "an object")
	for name, v := range child {
		child[name] = entry{RawMessage: v.RawMessage, spelling: o.spell(key) + "." + name}
	}
	return child, err
}

// entry returns a value that keeps its spelling under another key.
func (o object) entry(key string) entry {
	return entry{RawMessage: o[key].RawMessage, spelling: o.spell(key)}
}

// spell returns a key as the file has it, or would.
func (o object) spell(key string) string {
	if parent, name, nested := strings.Cut(key, "."); nested && o[key].spelling == "" {
		return o.spell(parent) + "." + name
	}
	return cmp.Or(o[key].spelling, key)
}

var sizeKey = regexp.MustCompile(`_(size|heads|dim|experts)$`)

// assumedSizes lists the keys that shapes depend on and that the file lacks.
func (o object) assumedSizes() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(o)), func(key string) bool { return !o[key].assumed || !sizeKey.MatchString(key) })
}

func (o object) Has(key string) bool {
	return len(o[key].RawMessage) > 0 && string(o[key].RawMessage) != "null"
}

func (o object) Float(key string) (float64, error)    { return decode[float64](o, key, "a number") }
func (o object) Bool(key string) (bool, error)        { return decode[bool](o, key, "a boolean") }
func (o object) String(key string) (string, error)    { return decode[string](o, key, "a string") }
func (o object) Strings(key string) ([]string, error) { return decode[[]string](o, key, "strings") }

func (o object) Ints(key string) ([]int, error) {
	if n, err := decode[wholeNumber](o, key, ""); err == nil {
		return []int{int(n)}, nil
	}
	list, err := decode[[]wholeNumber](o, key, "integers")
	var ints []int
	for _, n := range list {
		ints = append(ints, int(n))
	}
	return ints, err
}

// A wholeNumber is an integer however it is written: 128, 128.0 or 1.28e2.
type wholeNumber int32

func (n *wholeNumber) UnmarshalJSON(text []byte) error {
	var x float64
	if err := json.Unmarshal(text, &x); err != nil {
		return errors.WithStack(err)
	}
	if *n = wholeNumber(x); float64(*n) != x {
		return errors.Errorf("%v is no whole number of 32 bits", x)
	}
	return nil
}

func decode[T any](o object, key, want string) (v T, err error) {
	if !o.Has(key) {
		return v, errors.Errorf("key %s is missing", o.spell(key))
	}
	if json.Unmarshal(o[key].RawMessage, &v) != nil {
		return v, errors.Errorf("key %s does not hold %s", o.spell(key), want)
	}
	return v, nil
}
