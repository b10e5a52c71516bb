package openai

import (
	"math"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/examples/llm/sample"
)

const (
	maxStops       = 64
	maxStopBytes   = 1024
	maxTopLogprobs = 20
)

// A call is what a request asks of the engine, and how it wants the answer.
type call struct {
	model    string
	prompt   engine.Prompt
	settings engine.Settings

	stream, streamUsage bool
	oneToolCall         bool
}

// readCall takes the parameters that both kinds of completion have.
func (h *Handler) readCall(o *object) *call {
	c := &call{settings: engine.Settings{Sampling: h.readSampling(o), Stop: readStops(o)}}
	take(o, "model", &c.model)
	c.readLimit(o, "max_tokens")
	take(o, "stream", &c.stream)
	o.child("stream_options", func(o *object) {
		take(o, "include_usage", &c.streamUsage)
		o.only("include_obfuscation", "false")
	})
	o.only("n", "1")
	o.ignore("user")
	return c
}

func (c *call) readLimit(o *object, name string) {
	if limit := &c.settings.MaxTokens; take(o, name, limit) {
		if o.need(*limit >= 0, name, "it cannot be negative; leave it out for the default"); *limit == 0 {
			*limit = engine.NoTokens
		}
	}
}

func (c *call) readTopLogprobs(o *object, name string) bool {
	top := &c.settings.TopLogprobs
	found := take(o, name, top)
	o.need(*top >= 0 && *top <= maxTopLogprobs, name, "want 0 to %d", maxTopLogprobs)
	return found
}

func (h *Handler) readSampling(o *object) *sample.Config {
	c := h.sampling
	number := func(name string, into *float64, least, most float64) bool {
		found := take(o, name, into)
		o.need(!found || *into >= least && *into <= most, name, "want %v to %v", least, most)
		return found
	}
	number("temperature", &c.Temperature, 0, 100)
	if number("top_p", &c.TopP, 0, 1) {
		c.SetTopP(c.TopP)
	}
	number("min_p", &c.MinP, 0, 1)
	number("presence_penalty", &c.PresencePenalty, -2, 2)
	number("frequency_penalty", &c.FrequencyPenalty, -2, 2)
	number("repeat_penalty", &c.RepeatPenalty, 0, 100)
	if number("repetition_penalty", &c.RepeatPenalty, 0, 100) {
		c.RepeatLastN = -1 // under this name it has no window
	}
	take(o, "repeat_last_n", &c.RepeatLastN)
	take(o, "top_k", &c.TopK)

	var seed int64
	if !take(o, "seed", &seed) || seed == -1 {
		seed = rand.Int64()
	}
	c.Seed, c.Bias = uint64(seed), h.readBias(o)
	return &c
}

func (h *Handler) readBias(o *object) map[int]float64 {
	const most = 100
	var given map[string]float64
	take(o, "logit_bias", &given)
	biases := map[int]float64{}
	for key, bias := range given {
		id, err := strconv.Atoi(key)
		o.need(err == nil && id >= 0 && id < h.engine.Vocabulary(), "logit_bias", "%.40q is not a token id below %d", key, h.engine.Vocabulary())
		o.need(math.Abs(bias) <= most, "logit_bias", "want -%d to %[1]d", most)
		biases[id] = bias
	}
	return biases
}

func readStops(o *object) []string {
	stops := make([]string, 1)
	if o.isArray("stop") {
		take(o, "stop", &stops)
	} else {
		take(o, "stop", &stops[0])
	}
	o.need(len(stops) <= maxStops && !slices.ContainsFunc(stops, func(stop string) bool { return len(stop) > maxStopBytes }),
		"stop", "want at most %d strings of %d bytes", maxStops, maxStopBytes)
	return slices.DeleteFunc(stops, func(stop string) bool { return stop == "" })
}

// check refuses a call before any of its answer is sent. Its prompt came from the named parameter.
func (h *Handler) check(c *call, param string) error {
	if n := len(c.prompt.IDs); n >= h.engine.Context() {
		return badParam(param, "context_length_exceeded", "the prompt has %d tokens, but this model's maximum context length is %d tokens, with the reply", n, h.engine.Context())
	}
	if _, err := h.engine.Files().Tokenizer(); err != nil && len(c.settings.Stop) > 0 {
		return badParam("stop", "unsupported_parameter", "the model has no tokenizer")
	}
	err := h.engine.Check(c.prompt, c.settings)
	if errors.Is(err, engine.ErrInvalid) {
		return badParam(param, "invalid_value", "%v", err)
	}
	return err
}
