package main

import (
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/examples/llm/openai"
)

const (
	keyVariable = "SLUICE_API_KEY"
	maxBatch    = 1024
	maxQueue    = 1 << 20
)

type options struct {
	cli.Flags
	address      *net.TCPAddr
	apiKey, name string

	batch, queue, kvMemory int
	drain                  time.Duration
}

func parseOptions(args []string, help io.Writer) (_ *options, err error) {
	o, f := new(options), flag.NewFlagSet("serve", flag.ContinueOnError)
	listen := f.String("listen", "127.0.0.1:8080", "the `address` to listen on; any but a loopback one needs an API key")
	f.StringVar(&o.apiKey, "api-key", "", "the `key` that clients must send (default $"+keyVariable+", which other users cannot see)")
	f.StringVar(&o.name, "name", "", "the model's `id` (default: the name of its file or folder)")
	f.IntVar(&o.batch, "batch", engine.DefaultBatch, "the most `requests` that run at once")
	f.IntVar(&o.queue, "queue", openai.DefaultQueue, "the most `requests` that wait beyond those; others get a 429")
	f.Func("kv-memory", "`size` of the KV memory that requests and the prefix cache share (default: a whole context, and 1,024 tokens for each other request of a batch)",
		func(text string) (err error) {
			o.kvMemory, err = cli.ParseSize(text)
			return err
		})
	f.DurationVar(&o.drain, "drain", 30*time.Second, "how long requests may go on after SIGTERM")
	if err := o.Parse(f, args, fmt.Sprint(engine.DefaultContext), help); err != nil {
		return nil, err
	}
	if !o.Given("api-key") {
		o.apiKey = os.Getenv(keyVariable)
	}
	o.apiKey = strings.TrimSpace(o.apiKey) // secrets in files end in a newline
	if _, err := strconv.Atoi(*listen); err == nil {
		*listen = "127.0.0.1:" + *listen
	}
	if o.address, err = net.ResolveTCPAddr("tcp", *listen); err != nil {
		return nil, errors.Wrap(err, "-listen")
	}
	switch {
	case o.Given("api-key") && o.apiKey == "":
		return nil, errors.New("-api-key is empty")
	case o.apiKey == "" && !o.address.IP.IsLoopback():
		return nil, errors.Errorf("-listen %s is open to other machines, so it needs -api-key or %s", *listen, keyVariable)
	case o.batch < 1 || o.batch > maxBatch:
		return nil, errors.Errorf("-batch is %d: give 1 to %d", o.batch, maxBatch)
	case o.queue < 0 || o.queue > maxQueue:
		return nil, errors.Errorf("-queue is %d: give 0 to %d", o.queue, maxQueue)
	}
	return o, nil
}
