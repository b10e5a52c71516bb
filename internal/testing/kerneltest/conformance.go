// Package kerneltest holds a backend to the contract of package kernel: the answers of the plain Go
// twin, within what each operation may round, and bits that depend only on shapes and data.
//
// [Conformance] is the suite. [Rig] is the harness under it, which benchmarks use too.
package kerneltest

import (
	"fmt"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/kernel/cpu"
)

// Conformance checks every operation of backend on dev. Subtests are named after the operations,
// with Layer, Waves, Invariance and Apart for what must not change a bit. Under -short only the essential
// cases run, which are small and still reach every kernel.
//
// The cases run in parallel, each on its own stream, and after Conformance has returned: close dev
// with t.Cleanup. A fault fails every case that follows it, so look for one with -parallel 1.
func Conformance(t *testing.T, dev device.Device, backend kernel.Backend) {
	twin := CPU(t)
	s := suite{dev: dev, backend: backend, twin: twin, twinBackend: cpu.Plain(twin)}
	for _, group := range []struct {
		name  string
		cases func(suite)
	}{
		{"Embed", embed}, {"MatMul", matMul}, {"HeadMatMul", headMatMul}, {"RMSNorm", rmsNorm}, {"Binary", binary},
		{"Scale", scale}, {"Activate", activate}, {"TopK", topK},
		{"Route", route}, {"Experts", experts}, {"CachedExperts", cachedExperts}, {"Combine", combine},
		{"Rope", rope}, {"Attention", attention}, {"CausalConv", causalConv}, {"DeltaRule", deltaRule},
		{"Select", selectGroups}, {"SparseAttention", sparseAttention}, {"Streams", streams},
		{"BalancedStreams", balancedStreams}, {"Pool", pool}, {"CompressedAttention", compressedAttention}, {"KeepColumns", keepColumns},
		{"SparseLatentAttention", sparseLatentAttention}, {"ChannelDelta", channelDelta}, {"LayerNorm", layerNorm},
		{"MatMulBack", matMulBack}, {"Outer", outer}, {"AddProduct", addProduct}, {"Grouped", grouped},
		{"ActivateBack", activateBack},
		{"RMSNormBack", rmsNormBack}, {"Gather", gather}, {"Scatter", scatter}, {"RowDot", rowDot},
		{"RouteBack", routeBack},
		{"HeadMatMulBack", headMatMulBack}, {"HeadOuter", headOuter}, {"LimitBack", limitBack}, {"CrossEntropy", crossEntropy},
		{"ExactAttention", exactAttention}, {"AttentionBack", attentionBack}, {"CausalConvBack", causalConvBack}, {"DeltaRuleBack", deltaRuleBack},
		{"Layer", layers}, {"Waves", waves}, {"Invariance", invariance}, {"Apart", apart},
	} {
		t.Run(group.name, func(t *testing.T) { group.cases(s.parallel(t)) })
	}
}

type suite struct {
	t                    *testing.T
	dev, twin            device.Device
	backend, twinBackend kernel.Backend
	drawn                draws
}

func (s suite) parallel(t *testing.T) suite {
	t.Parallel()
	s.t, s.drawn = t, draws{}
	return s
}

// A scenario allocates arrays on a rig and runs operations on them.
type scenario func(r *Rig)

// A rank says whether a case runs under -short.
type rank bool

const (
	essential rank = true
	thorough  rank = false
)

// run makes a subtest, unless -short rules it out.
func (s suite) run(rank rank, name string, f func(s suite)) {
	if rank == essential || !testing.Short() {
		s.t.Run(name, func(t *testing.T) { f(s.parallel(t)) })
	}
}

// check compares a scenario's results with the twin's. It then plays it again with its arrays only
// as aligned as the contract promises, which must not change a bit.
func (s suite) check(rank rank, name string, play scenario) {
	s.run(rank, name, func(s suite) {
		got := s.results(0, play)
		s.compare("against the twin", approximates, got, s.reference(play))
		s.compare("at other addresses", identical, s.results(4, play), got)
	})
}

func (s suite) results(skew int, play scenario) []result {
	r := NewRig(s.t, s.dev, s.backend)
	r.skew = skew
	return s.play(r, play)
}

func (s suite) reference(play scenario) []result {
	return s.play(NewRig(s.t, s.twin, s.twinBackend), play)
}

func (s suite) play(r *Rig, play scenario) []result {
	if r.dev.Info().Kind == device.CPU {
		defer r.release() // for the case's next rig to use
	}
	r.drawn = s.drawn
	play(r)
	return r.collect()
}

func (s suite) compare(how string, agree func(got, want result) error, got, want []result) {
	s.t.Helper()
	if len(want) == 0 || len(got) != len(want) {
		s.t.Fatalf("%s: %d results, want %d and at least one", how, len(got), len(want))
	}
	const most = 3 // later results differ because these do
	for i, failures := 0, 0; i < len(want) && failures < most; i++ {
		if err := agree(got[i], want[i]); err != nil {
			failures++
			s.t.Errorf("%s: result %d, %s: %v", how, i, want[i].name, err)
		}
	}
}

// shape names a case by its sizes, as in 7x37x640.
func shape(first int, rest ...int) string {
	name := fmt.Sprint(first)
	for _, n := range rest {
		name += fmt.Sprint("x", n)
	}
	return name
}

// mode names a case by the kernels that it asks for.
func mode(decode bool) string {
	if decode {
		return "decode"
	}
	return "prompt"
}

// flag adds an option to the name of a case that has it.
func flag(set bool, name string) string {
	if set {
		return "," + name
	}
	return ""
}
