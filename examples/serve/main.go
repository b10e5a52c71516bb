// Serve puts a Mixture-of-Experts model behind OpenAI's HTTP protocol. With no arguments it serves a small
// embedded model that writes Go, on 127.0.0.1:8080.
//
//	serve -model Qwen3-30B-A3B-Q4_K_M.gguf -expert-memory 25%
//
// Run it with -h for its flags.
package main

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"net"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/examples/llm/openai"
	"github.com/sluice/sluice/ops"
)

func main() {
	cli.Main("serve", func(ctx context.Context, args []string, con cli.Console) error { return run(ctx, args, con) })
}

// run opens things in the order of their cost, so that a port in use shows before any weight is read.
func run(ctx context.Context, args []string, con cli.Console, extra ...ops.Option) (err error) {
	closing := func(c io.Closer) { err = cmp.Or(err, c.Close()) }
	o, err := parseOptions(args, con.Out)
	if err != nil {
		return err
	}
	listener, err := net.ListenTCP("tcp", o.address)
	if err != nil {
		return err
	}
	defer listener.Close()
	model, err := o.Open(ctx, con)
	if err != nil {
		return err
	}
	defer closing(model)
	log := slog.New(slog.NewTextHandler(con.Err, nil))
	files, err := inspect(ctx, model, con, log)
	if err != nil {
		return err
	}
	rt, err := model.NewRuntime(con, extra...)
	if err != nil {
		return err
	}
	defer closing(rt)
	e, err := con.Load(ctx, rt, files, engine.Options{Model: model.Options(engine.DefaultContext), Batch: o.batch, KVMemory: o.kvMemory})
	if err != nil {
		return err
	}
	defer closing(e)

	names := []string{cmp.Or(o.name, model.FileName()), model.FileName(), model.Name, o.Model}
	log.Info("listening", "url", "http://"+listener.Addr().String()+"/v1", "model", names[0], "context", e.Context(), "device", rt.Info().Name)
	handler := openai.NewHandler(e, openai.Options{Names: names, APIKey: o.apiKey, MaxRequests: o.batch + o.queue, Logger: log})
	return handler.Serve(ctx, listener, o.drain)
}

// inspect says at the start what requests would otherwise be the first to find.
func inspect(ctx context.Context, model *cli.Model, con cli.Console, log *slog.Logger) (*engine.Files, error) {
	files, err := model.Inspect(con)
	if err != nil {
		return nil, err
	}
	if sampling, _ := files.Sampling(); sampling.Check() != nil {
		return nil, errors.Wrapf(sampling.Check(), "%s declares a bad sampling setting", model.Path())
	}
	if _, err := files.Template(ctx); err != nil {
		log.Warn("only /v1/completions will work", "reason", err.Error())
	}
	return files, nil
}
