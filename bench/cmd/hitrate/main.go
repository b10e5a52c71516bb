// Hitrate replays a routing trace through the cache's policies, and prints the hit rate at each
// budget, so that you can tell how much GPU memory a model needs.
//
// Usage:
//
//	hitrate [-shares 12.5,25,50] [-expert-size 2.65MB] model.trace.gz
//
// A share is a percentage of all the experts. With the size of one expert, it also prints each
// budget in bytes, and the bytes that a token has to load.
package main

import (
	"flag"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/trace"
	"github.com/sluice/sluice/memory"
)

func main() {
	shares := flag.String("shares", "5,12.5,25,37.5,50,75", "`percentages` of the experts to cache")
	size := flag.String("expert-size", "0", "`bytes` in one expert, such as 2.65MB")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: hitrate [flags] model.trace.gz")
		flag.PrintDefaults()
	}
	if flag.Parse(); flag.NArg() != 1 {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(os.Stdout, flag.Arg(0), *shares, *size); err != nil {
		fmt.Fprintln(os.Stderr, "hitrate:", err)
		os.Exit(1)
	}
}

// A budget is one row of the table.
type budget struct {
	share         float64
	standard, lru *simulation
}

func run(out io.Writer, path, shareList, size string) error {
	shares, err := parseShares(shareList)
	if err != nil {
		return err
	}
	expertBytes, err := humanize.ParseBytes(size)
	if err != nil || expertBytes > 1<<38 {
		return errors.Errorf("-expert-size %q is not the size of an expert, such as 2.65MB", size)
	}
	h, budgets, err := replayFile(path, shares)
	if err != nil {
		return err
	}
	return report(out, h, budgets, expertBytes)
}

func parseShares(list string) ([]float64, error) {
	var shares []float64
	for field := range strings.SplitSeq(list, ",") {
		share, err := strconv.ParseFloat(strings.Trim(field, " %"), 64)
		if err != nil || !(share > 0 && share <= 100) {
			return nil, errors.Errorf("-shares has %q, which is not a percentage above 0 and up to 100", field)
		}
		shares = append(shares, share)
	}
	return shares, nil
}

func replayFile(path string, shares []float64) (trace.Header, []budget, error) {
	f, err := os.Open(path)
	if err != nil {
		return trace.Header{}, nil, err
	}
	defer f.Close()
	r, err := trace.NewReader(f)
	if err != nil {
		return trace.Header{}, nil, errors.Wrap(err, path)
	}
	var budgets []budget
	var all []*simulation
	for _, share := range shares {
		slots := max(int(share*float64(r.Layers*r.Experts)/100), 1)
		b := budget{share, newSimulation(r.Header, slots, memory.LongestWait()), newSimulation(r.Header, slots, memory.LRU())}
		budgets, all = append(budgets, b), append(all, b.standard, b.lru)
	}
	return r.Header, budgets, errors.Wrap(replay(r, all), path)
}

func report(out io.Writer, h trace.Header, budgets []budget, expertBytes uint64) error {
	tokens := budgets[0].standard.uses / (h.Layers * h.TopK)
	fmt.Fprintf(out, "%s: %d layers of %d experts, top-%d; %d tokens from an empty cache\n\n", h.Model, h.Layers, h.Experts, h.TopK, tokens)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprint(table, "cached\tslots\thits\twith LRU\tmisses a token\t")
	if expertBytes > 0 {
		fmt.Fprint(table, "budget\tloaded a token\t")
	}
	for _, b := range budgets {
		s := b.standard
		misses := float64(s.uses-s.hits) / float64(tokens)
		fmt.Fprintf(table, "\n%g%%\t%d\t%.1f%%\t%.1f%%\t%.1f\t", b.share, s.slots, s.hitRate(), b.lru.hitRate(), misses)
		if expertBytes > 0 {
			fmt.Fprintf(table, "%s\t%s\t", humanize.IBytes(uint64(s.slots)*expertBytes), humanize.Bytes(uint64(misses*float64(expertBytes))))
		}
	}
	fmt.Fprintln(table)
	return table.Flush()
}
