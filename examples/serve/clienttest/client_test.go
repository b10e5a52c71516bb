// Package clienttest tries the serve command with OpenAI's own client. It builds the command itself, so
// run it with -count 1.
package clienttest

import (
	"bufio"
	"errors"
	"io"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/sluice/sluice/internal/testing/scripted"
)

func serve(t *testing.T) (url string) {
	program := filepath.Join(t.TempDir(), "serve.exe")
	if out, err := exec.Command("go", "build", "-C", "..", "-o", program).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	cmd := exec.CommandContext(t.Context(), program, "-model", scripted.Model(t), "-device", "cpu", "-listen", "0", "-api-key", "secret")
	log, err := cmd.StderrPipe()
	if err := errors.Join(err, cmd.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() }) // it is killed
	for lines := bufio.NewScanner(log); lines.Scan(); t.Log(lines.Text()) {
		if match := regexp.MustCompile(`url=(\S+)`).FindStringSubmatch(lines.Text()); match != nil {
			go func() { _, _ = io.Copy(io.Discard, log) }()
			return match[1]
		}
	}
	t.Fatal("the server never listened")
	return ""
}

// saying returns the options that make the model write some tokens.
func saying(ids ...int) []option.RequestOption {
	bias := map[string]float64{}
	for id, value := range scripted.Bias(ids...) {
		bias[strconv.Itoa(id)] = value
	}
	return []option.RequestOption{
		option.WithJSONSet("logit_bias", bias), option.WithJSONSet("temperature", 0),
		option.WithJSONSet("repeat_penalty", 100), option.WithJSONSet("repeat_last_n", 8),
	}
}

func TestOpenAIsClient(t *testing.T) {
	client := openai.NewClient(option.WithBaseURL(serve(t)), option.WithAPIKey("secret"), option.WithMaxRetries(0))
	models, err := client.Models.List(t.Context())
	if err != nil || len(models.Data) != 1 || models.Data[0].ID != "scripted" {
		t.Fatalf("got %+v, %v", models, err)
	}
	question := openai.ChatCompletionNewParams{
		Model: "scripted", Seed: openai.Int(1), Logprobs: openai.Bool(true), TopLogprobs: openai.Int(2),
		Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("time?")},
		Tools:    []openai.ChatCompletionToolUnionParam{openai.ChatCompletionFunctionTool(openai.FunctionDefinitionParam{Name: "now"})},
	}

	t.Run("streams a tool call, and goes on from its result", func(t *testing.T) {
		params := question
		params.StreamOptions.IncludeUsage = openai.Bool(true)
		stream := client.Chat.Completions.NewStreaming(t.Context(), params, saying(scripted.ToolCall, scripted.Call, scripted.EndToolCall, scripted.End)...)
		var first openai.ChatCompletionAccumulator
		for stream.Next() {
			if !first.AddChunk(stream.Current()) {
				t.Fatalf("%s does not fit the chunks before it", stream.Current().RawJSON())
			}
		}
		if err := stream.Err(); err != nil {
			t.Fatal(err)
		}
		c := first.Choices[0]
		if calls := c.Message.ToolCalls; c.FinishReason != "tool_calls" || len(calls) != 1 || calls[0].Function.Arguments != `{"zone":"UTC"}` || first.Usage.CompletionTokens != 4 {
			t.Fatalf("got %+v", first.ChatCompletion)
		}
		params = question
		params.Messages = append(params.Messages, c.Message.ToParam(), openai.ToolMessage("noon", c.Message.ToolCalls[0].ID))
		second, err := client.Chat.Completions.New(t.Context(), params, saying(scripted.Think, scripted.Hmm, scripted.EndThink, scripted.Hello, scripted.End)...)
		if err != nil {
			t.Fatal(err)
		}
		if c := second.Choices[0]; c.Message.Content != "Hello" || c.Message.JSON.ExtraFields["reasoning_content"].Raw() != `"Hmm"` || c.FinishReason != "stop" ||
			len(c.Logprobs.Content[3].TopLogprobs) != 2 || second.Usage.PromptTokensDetails.CachedTokens < first.Usage.PromptTokens {
			t.Errorf("got %s", second.RawJSON())
		}
	})

	t.Run("completes a text", func(t *testing.T) {
		got, err := client.Completions.New(t.Context(), openai.CompletionNewParams{
			Model: "scripted", Prompt: openai.CompletionNewParamsPromptUnion{OfString: openai.String("a")},
			Stop: openai.CompletionNewParamsStopUnion{OfStringArray: []string{"oH"}}, Logprobs: openai.Int(1),
		}, saying(scripted.Hello, scripted.Hmm)...)
		if err != nil || got.Choices[0].Text != "Hell" || got.Choices[0].Logprobs.Tokens[0] != "Hello" {
			t.Errorf("got %+v, %v", got, err)
		}
	})

	t.Run("reads errors", func(t *testing.T) {
		var refusal *openai.Error
		if _, err := client.Chat.Completions.New(t.Context(), question, option.WithJSONSet("n", 2)); !errors.As(err, &refusal) || refusal.StatusCode != http.StatusBadRequest || refusal.Param != "n" {
			t.Errorf("got %v", err)
		}
		if _, err := client.Models.List(t.Context(), option.WithAPIKey("wrong")); !errors.As(err, &refusal) || refusal.Code != "invalid_api_key" {
			t.Errorf("got %v", err)
		}
	})
}
