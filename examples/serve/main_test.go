package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm/sample"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/ops"
)

// asProgram, in the environment, makes the test binary run main.
const asProgram = "SLUICE_TEST_AS_SERVE"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	m.Run()
}

// awaitURL reads a server's log until that says where it listens, and then drops the rest.
func awaitURL(t *testing.T, log io.Reader) string {
	t.Helper()
	for lines := bufio.NewScanner(log); lines.Scan(); {
		if match := regexp.MustCompile(`url=(\S+)`).FindStringSubmatch(lines.Text()); match != nil {
			go func() { _, _ = io.Copy(io.Discard, log) }()
			return match[1]
		}
		t.Log(lines.Text())
	}
	t.Fatal("the server never listened")
	return ""
}

// start runs a server until the test ends, or it fails.
func start(t *testing.T, args []string, extra ...ops.Option) (url string, wait func() error) {
	log, logged := io.Pipe()
	ended := make(chan error, 1)
	go func() {
		defer logged.Close()
		ended <- run(t.Context(), append(args, "-listen", "127.0.0.1:0"), cli.Console{Err: logged}, extra...)
	}()
	wait = sync.OnceValue(func() error { return <-ended })
	t.Cleanup(func() { _ = wait() })
	return awaitURL(t, log), wait
}

func complete(t *testing.T, url, key, params string) *http.Response {
	t.Helper()
	r, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url+"/completions", strings.NewReader("{"+params+"}"))
	if err != nil {
		t.Fatal(err)
	}
	r.Header.Set("Authorization", "Bearer "+key)
	r.Close = true
	response, err := http.DefaultClient.Do(r)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { response.Body.Close() })
	return response
}

func TestItServesGopherMoEAndDrainsAtSIGTERM(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("a process cannot be sent SIGTERM")
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-device", "cpu", "-listen", "0", "-threads", "1", "-drain", "10m")
	cmd.Env = append(os.Environ(), asProgram+"=1", keyVariable+"=secret\n")
	log, err := cmd.StderrPipe()
	if err := errors.Join(err, cmd.Start()); err != nil {
		t.Fatal(err)
	}
	url := awaitURL(t, log)
	if got := complete(t, url, "wrong", `"prompt": "a"`); got.StatusCode != http.StatusUnauthorized {
		t.Errorf("a wrong key gave %s", got.Status)
	}
	stream := complete(t, url, "secret", `"prompt": "func main() {", "model": "gopher-moe", "stream": true, "max_tokens": 50, "seed": 1`)
	errSignal := cmd.Process.Signal(syscall.SIGTERM)
	events, errRead := io.ReadAll(stream.Body)
	if err := errors.Join(errSignal, errRead, cmd.Wait()); err != nil || !strings.HasSuffix(string(events), "data: [DONE]\n\n") {
		t.Errorf("got %v, after:\n%s", err, events)
	}
}

func TestALostDeviceEndsItWithAnError(t *testing.T) {
	t.Setenv(keyVariable, "")
	dev := devicetest.Watch(t, host.New())
	url, wait := start(t, nil, ops.Device(dev))
	dev.PoisonAt(0)
	if got := complete(t, url, "", `"prompt": "a"`); got.StatusCode != http.StatusServiceUnavailable {
		t.Errorf("the request gave %s", got.Status)
	}
	if err := wait(); !errors.Is(err, device.ErrContextPoisoned) {
		t.Errorf("it ended with %v", err)
	}
}

func TestAnAdapterGivesPEFTsProbabilities(t *testing.T) {
	t.Setenv(keyVariable, "")
	want := reference.Open(t, reference.Path(t, "lora", "qwen3_moe", "expected.safetensors"))
	ids, logits := want.Ints("ids"), want.Floats("logits")
	_, best := sample.Logprobs(logits[len(logits)-len(logits)/len(ids):], 0, 1)
	url, _ := start(t, []string{"-device", "cpu", "-model", reference.Path(t, "models", "qwen3_moe", "model.gguf"), "-lora", reference.Path(t, "lora", "qwen3_moe", "adapter")})
	var got struct {
		Choices [1]struct {
			Logprobs struct {
				Tokens [1]float64 `json:"token_logprobs"`
			}
		}
	}
	prompt := strings.ReplaceAll(fmt.Sprint(ids), " ", ",")
	err := json.NewDecoder(complete(t, url, "", `"temperature": 0, "max_tokens": 1, "logprobs": 0, "prompt": `+prompt).Body).Decode(&got)
	if logprob := got.Choices[0].Logprobs.Tokens[0]; err != nil || !(math.Abs(logprob-best[0].Logprob) <= 1e-2) {
		t.Errorf("got %v, %v; want %v", logprob, err, best[0].Logprob)
	}
}

func TestItListensBeyondLoopbackOnlyWithAKey(t *testing.T) {
	t.Setenv(keyVariable, "")
	for address, open := range map[string]bool{":8080": true, "0.0.0.0:8080": true, "[::]:8080": true, "192.0.2.1:80": true, "": true, "[::1]:80": false, "8080": false} {
		if _, err := parseOptions([]string{"-listen", address}, nil); open {
			reference.Refused(t, err, "needs -api-key")
		} else if err != nil {
			t.Error(err)
		}
		if _, err := parseOptions([]string{"-listen", address, "-api-key", "k"}, nil); err != nil {
			t.Error(err)
		}
	}
}

func TestBadFlagsAreRefusedByName(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer taken.Close()
	for want, args := range map[string][]string{
		"-api-key is empty":     {"-api-key", " "},
		"-batch is 0":           {"-batch", "0"},
		"-queue is -1":          {"-queue", "-1"},
		"such as 512MiB":        {"-kv-memory", "4"},
		"cannot hold a context": {"-kv-memory", "4kB"},
		"-listen":               {"-listen", "127.0.0.1"},
		taken.Addr().String():   {"-listen", taken.Addr().String()},
	} {
		err := run(t.Context(), append([]string{"-device", "cpu", "-listen", "0"}, args...), cli.Console{Err: io.Discard})
		reference.Refused(t, err, want)
	}
}
