// Finetune trains a Mixture-of-Experts model with a quarter of its experts resident. The model learns
// to tell who wins a noughts-and-crosses position with perfect play, and is tested on positions that
// it has never seen.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/pkg/errors"
)

type options struct {
	steps                      int
	resident, clip             float64
	device, save, resume, work string
}

func main() {
	var o options
	flag.IntVar(&o.steps, "steps", 1000, "stop after this step, counting those of a save that is resumed")
	flag.Float64Var(&o.resident, "resident", 0.25, "the share of the experts that is resident, from 0 to 1")
	flag.Float64Var(&o.clip, "clip", 0, "clip gradients to this global `norm` (default none, or that of a save that is resumed)")
	flag.StringVar(&o.device, "device", "auto", "auto, cpu, cuda or cuda:N")
	flag.StringVar(&o.save, "save", "", "save to this `folder` at each report, and on Ctrl-C")
	flag.StringVar(&o.resume, "resume", "", "go on from the save in this `folder`")
	flag.StringVar(&o.work, "work", "", "keep the working file in this `folder` (default the temporary one)")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := errors.Errorf("%q is not a flag: see -help", flag.Arg(0))
	if flag.NArg() == 0 {
		err = run(ctx, o, os.Stdout)
	}
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "finetune:", err)
		os.Exit(1)
	}
}
