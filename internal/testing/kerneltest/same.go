package kerneltest

import (
	"math"
	"slices"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/kernel/cpu"
)

// SameAsCPU checks that backend decodes experts to the bits of the CPU's fastest backend, wherever
// [kernel.SameEverywhere] says so. One NaN is as good as another, since processors differ in which they
// make. The cases run as those of [Conformance] do.
func SameAsCPU(t *testing.T, dev device.Device, backend kernel.Backend) {
	twin := host.New()
	t.Cleanup(func() { _ = twin.Close() })
	s := suite{t: t, dev: dev, backend: backend, twin: twin, twinBackend: cpu.New(twin)}
	for _, e := range sameShapes() {
		ffn := kernel.FFN{
			Gate: kernel.Projection{Type: e.Gate}, Up: kernel.Projection{Type: e.Up}, Down: kernel.Projection{Type: e.Down},
			Gated: !e.Plain, Activation: e.Activation,
		}
		if kernel.SameEverywhere(&ffn, false) {
			s.run(essential, e.String(), func(s suite) { checkSame(s, e) })
		}
	}
}

// sameShapes have every type at several widths, and every activation with every option.
func sameShapes() []ExpertShape {
	shapes := append(slices.Clone(mixed), mixedApart)
	for _, t := range everyType {
		sizes := [][2]int{{32, 32}, {96, 288}, {2880, 160}, {224, 1312}}
		if n := quant.BlockValues(t); n > 32 {
			sizes = [][2]int{{n, n}, {7 * n, n}, {n, 5 * n}}
		}
		for i, size := range sizes {
			shapes = append(shapes, ExpertShape{Gate: t, Up: t, Down: t, Hidden: size[0], Width: size[1], Biased: i%2 == 1})
		}
	}
	for _, a := range activations {
		for i := range 4 {
			shapes = append(shapes, ExpertShape{
				Gate: quant.Q4_0, Up: quant.Q8_0, Down: quant.Q5_1, Hidden: 160, Width: 352, Plain: i%2 == 1, Biased: i >= 2, Activation: a.Activation,
			})
		}
	}
	return shapes
}

// tokenKinds turn x, the ordinary value of column i, into that of a token which is hard to get right.
var tokenKinds = []struct {
	name  string
	value func(x float32, i int) float32
}{
	{"ordinary", func(x float32, _ int) float32 { return x }},
	{"large", func(x float32, _ int) float32 { return 60 * x }},
	{"huge", func(x float32, _ int) float32 { return 1e19 * x }},
	{"near overflow", func(x float32, _ int) float32 { return 1e37 * x }},
	{"tiny", func(x float32, _ int) float32 { return 1e-19 * x }},
	{"near underflow", func(x float32, _ int) float32 { return 1e-36 * x }},
	{"denormal", func(x float32, _ int) float32 { return 1e-41 * x }},
	{"zeros", func(x float32, _ int) float32 { return 0 * x }},
	{"groups of zeros", func(x float32, i int) float32 { return x * float32(i/32%2) }},
	{"halfway between levels", func(_ float32, i int) float32 { return inColumn(i%32, 127, float32(i%200)-99.5) / 128 }},
	{"an outlier", func(x float32, i int) float32 { return inColumn(i, 300, x) }},
	{"an Inf", func(x float32, i int) float32 { return inColumn(i, inf, x) }},
	{"a -Inf", func(x float32, i int) float32 { return inColumn(i, -inf, x) }},
	{"a NaN", func(x float32, i int) float32 { return inColumn(i, nan, x) }},
}

// inColumn returns odd in one column, and x in the others.
func inColumn(i int, odd, x float32) float32 {
	if i == 21 {
		return odd
	}
	return x
}

// checkSame runs a token of each kind through one expert: all together, looked up, and one by one.
func checkSame(s suite, e ExpertShape) {
	tokens := len(tokenKinds)
	play := func(r *Rig) {
		ffn, slots := r.Experts(e, 1)
		x := r.normals(tokens*e.Hidden, unitInput(e.Hidden))
		for i := range x {
			x[i] = tokenKinds[i/e.Hidden].value(x[i], i%e.Hidden)
		}
		direct := &kernel.Experts{
			FFN: ffn, Groups: []kernel.Group{{Slot: slots[0], Count: tokens}}, X: r.Floats(x),
			Out: r.output(tokens, e.Hidden, exactly), Tokens: tokens, TopK: 1, Decode: true,
		}
		together := kernel.CachedExperts{
			FFN: ffn, IDs: r.Ints(make([]int32, tokens)), Slots: r.Bytes(cast[byte](slots)), X: direct.X,
			Out: r.output(tokens, e.Hidden, exactly), Tokens: tokens, TopK: 1,
		}
		alone := together
		alone.Out = r.output(tokens, e.Hidden, exactly)
		r.name(alone.Out, "CachedExperts.Out, a token at a time")
		r.Run(direct, &together)
		cut{sizes: []int{1}}.run(r, tokens, []kernel.Op{&alone})
	}
	s.compare("against the CPU", sameTokens, s.results(0, play), s.reference(play))
}

// sameTokens reports every kind of token whose bits differ, and the first value that does.
func sameTokens(got, want result) error {
	var first error
	differing := map[string]int{}
	for i, w := range want.values {
		if g := got.values[i]; math.Float32bits(g) != math.Float32bits(w) && !(isNaN(g) && isNaN(w)) {
			if differing[tokenKinds[i/want.width].name]++; first == nil {
				first = want.mismatch(i, g)
			}
		}
	}
	return errors.Wrapf(first, "so many values differ, by kind of token: %v", differing)
}
