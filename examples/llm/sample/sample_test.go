package sample

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/ops"
)

func sampler(t testing.TB, c Config) *Sampler {
	t.Helper()
	s, err := New(c)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func draw(t testing.TB, c Config, logits []float32, n int) []int {
	t.Helper()
	s, ids := sampler(t, c), make([]int, n)
	for i := range ids {
		var err error
		if ids[i], err = s.Next(logits); err != nil {
			t.Fatal(err)
		}
	}
	return ids
}

func normal(n int, spread float64) []float32 {
	random, logits := rand.New(rand.NewPCG(1, 2)), make([]float32, n)
	for i := range logits {
		logits[i] = float32(random.NormFloat64() * spread)
	}
	return logits
}

var negativeInfinity = float32(math.Inf(-1))

func TestEveryWayOfBeingGreedyTakesTheFirstHighestLogit(t *testing.T) {
	none := Config{Temperature: 5}
	none.SetTopP(0)
	for at := range 35 {
		logits := normal(37, 1)
		logits[at], logits[36], logits[35] = 9, 9, negativeInfinity
		for _, c := range []Config{{}, {TopP: 1}, {Temperature: 5, TopK: 1, TopP: 1}, {Temperature: 5, TopP: 1e-9}, none} {
			if got := draw(t, c, logits, 1)[0]; got != at {
				t.Errorf("%+v chose %d, want %d", c, got, at)
			}
		}
	}
}

func TestDrawsFollowTheDistribution(t *testing.T) {
	logits := []float32{negativeInfinity}
	for _, p := range []float64{0.1, 0.4, 0.2, 0.3} {
		logits = append(logits, float32(math.Log(p)+7))
	}
	for c, want := range map[*Config][]float64{
		{Temperature: 1, TopP: 1}:                      {0, 0.1, 0.4, 0.2, 0.3},
		{Temperature: 0.5}:                             {0, 1. / 30, 16. / 30, 4. / 30, 9. / 30},
		{Temperature: 1e-320, TopP: 1}:                 {0, 0, 1, 0, 0},
		{Temperature: 1e300, TopP: 1}:                  {0, 0.25, 0.25, 0.25, 0.25},
		{Temperature: 1, TopK: 2, TopP: 1}:             {0, 0, 4. / 7, 0, 3. / 7},
		{Temperature: 1, TopK: 99, TopP: 1}:            {0, 0.1, 0.4, 0.2, 0.3},
		{Temperature: 1, TopP: 0.75}:                   {0, 0, 4. / 9, 2. / 9, 3. / 9},
		{Temperature: 1, TopK: 3, TopP: .75}:           {0, 0, 4. / 7, 0, 3. / 7},
		{Temperature: 1, TopK: -1, TopP: 1, MinP: 0.4}: {0, 0, 4. / 9, 2. / 9, 3. / 9},
		{Temperature: 0.5, TopP: 1, MinP: 0.4}:         {0, 0, 16. / 25, 0, 9. / 25},
		{Temperature: 1, TopP: 1, MinP: 1}:             {0, 0, 1, 0, 0},
	} {
		const n = 40_000
		got := make([]float64, len(logits))
		for _, id := range draw(t, *c, logits, n) {
			got[id] += 1.0 / n
		}
		for id, p := range want {
			if !(math.Abs(got[id]-p) <= 4*math.Sqrt(p*(1-p)/n)+1e-9) {
				t.Errorf("%+v: token %d has frequency %.4f, want %.4f", c, id, got[id], p)
			}
		}
	}
}

func TestSelectionKeepsWhatSortingWould(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var values []float32
		var all []candidate
		for id, v := range rapid.SliceOfN(rapid.IntRange(1, 12), 1, 200).Draw(t, "values") { // small integers: ties, and exact sums
			values, all = append(values, float32(v)), append(all, candidate{int32(id), float32(v)})
		}
		sorted := slices.SortedFunc(slices.Values(all), byRank)

		k := rapid.IntRange(1, len(all)).Draw(t, "k")
		var s Sampler
		if err := s.gather(values, k); err != nil {
			t.Fatal(err)
		}
		got := topK(s.candidates, k)
		if slices.SortFunc(got, byRank); !slices.Equal(got, sorted[:k]) {
			t.Fatalf("top-k kept %v, want %v", got, sorted[:k])
		}

		p, n := rapid.Float64Range(0.001, 0.999).Draw(t, "p"), 1
		for sum(sorted[:n]) < p*sum(all) {
			n++
		}
		got, _ = topP(all, sum(all), p)
		if slices.SortFunc(got, byRank); !slices.Equal(got, sorted[:n]) {
			t.Fatalf("top-p kept %v, want %v", got, sorted[:n])
		}
	})
}

func TestAPenaltyLowersTheTokensInItsWindow(t *testing.T) {
	for _, c := range []struct {
		lastN        int
		logits       []float32
		prompt, want []int
	}{
		{-1, []float32{6, 5, 4, 1}, nil, []int{0, 1, 2, 0, 0}},
		{-1, []float32{-4, -5, -6, -9}, []int{0}, []int{1, 2, 0, 0}},
		{1, []float32{6, 5, 4, 1}, []int{0, 1}, []int{0, 1, 0, 1}},
		{2, []float32{6, 5, 4, 1}, []int{0, 0, 0}, []int{1, 2, 0, 1}},
		{0, []float32{6, 5, 4, 1}, []int{0}, []int{0, 0}},
	} {
		s := sampler(t, Config{RepeatPenalty: 2, RepeatLastN: c.lastN})
		s.Start([]int{0, 1, 2}) // and forgotten
		s.Start(c.prompt)
		for i, want := range c.want {
			if got, err := s.Next(c.logits); got != want || err != nil {
				t.Errorf("%+v: choice %d is %d, %v", c, i, got, err)
			}
		}
	}
}

func TestBiasesCountAlwaysAndPenaltiesOnceATokenIsChosen(t *testing.T) {
	for c, want := range map[*Config][]int{
		{PresencePenalty: 1.5}:                            {0, 1, 0, 0},
		{FrequencyPenalty: 1.5}:                           {0, 1, 0, 2, 1},
		{Bias: map[int]float64{3: 5.5, 99: 100}}:          {3, 3},
		{Bias: map[int]float64{0: math.Inf(-1), 1: -1.5}}: {2, 2},
	} {
		s := sampler(t, *c)
		s.Start([]int{0, 0})
		for i, want := range want {
			if got, err := s.Next([]float32{6, 5, 4, 1}); got != want || err != nil {
				t.Errorf("%+v: choice %d is %d, %v", c, i, got, err)
			}
		}
	}
}

func TestLogprobsAreTheLogarithmOfTheSoftmax(t *testing.T) {
	logits, total := append(normal(1000, 4), negativeInfinity), 0.0
	for _, logit := range logits {
		total += math.Exp(float64(logit))
	}
	ranked := slices.Sorted(slices.Values(logits))
	logprob, top := Logprobs(logits, 7, 5)
	for i, got := range append(top, Logprob{7, logprob}) {
		want := math.Log(math.Exp(float64(logits[got.ID])) / total)
		if !(math.Abs(got.Logprob-want) <= 1e-6) || len(top) != 5 || i < 5 && logits[got.ID] != ranked[1000-i] {
			t.Errorf("place %d of %d has %+v, want %v", i, len(top), got, want)
		}
	}
}

func TestAChoiceNeedsFewLogits(t *testing.T) {
	for c, want := range map[*Config]int{
		{}:                                    1,
		new(Default()):                        40,
		{Temperature: 1, TopP: 0.9}:           All,
		{RepeatPenalty: 1.1, RepeatLastN: -1}: 1 + 3,
		{RepeatPenalty: 0.9, RepeatLastN: -1}: All,
		{Bias: map[int]float64{1: -1, 2: -5}}: 1 + 2,
		{Bias: map[int]float64{1: 1}}:         All,
		{RepeatPenalty: 1.1, RepeatLastN: 3, Temperature: 1, TopK: 40, TopP: 1}:          40 + 2,
		{RepeatPenalty: 1.1, RepeatLastN: 3, Temperature: 1, TopK: math.MaxInt, TopP: 1}: All,
	} {
		s := sampler(t, *c)
		if s.Start([]int{7, 8, 9, 8}); s.Needs() != want {
			t.Errorf("%+v needs %d, want %d", c, s.Needs(), want)
		}
	}
}

func TestTheBestLogitsGiveTheChoicesThatAllDo(t *testing.T) {
	logit := rapid.OneOf(rapid.SampledFrom([]float32{negativeInfinity, -2, -1, 0, 1, 2, 4}), rapid.Float32Range(-4, 4))
	rapid.Check(t, func(r *rapid.T) {
		c := Config{
			RepeatPenalty:    rapid.SampledFrom([]float64{1, 0.5, 1.1, 2, 1e300}).Draw(r, "penalty"),
			Bias:             rapid.MapOfN(rapid.IntRange(0, 9), rapid.SampledFrom([]float64{-1, -3, math.Inf(-1), 2}), 0, 3).Draw(r, "bias"),
			PresencePenalty:  rapid.SampledFrom([]float64{0, 1, -1}).Draw(r, "presence"),
			FrequencyPenalty: rapid.SampledFrom([]float64{0, 0.5, -0.5}).Draw(r, "frequency"),
			RepeatLastN:      rapid.IntRange(-1, 8).Draw(r, "last n"),
			Temperature:      rapid.SampledFrom([]float64{0.7, 3, 0}).Draw(r, "temperature"),
			TopK:             rapid.IntRange(0, 70).Draw(r, "k"),
			TopP:             rapid.SampledFrom([]float64{1, 0.9, 0.5, 0}).Draw(r, "p"),
			MinP:             rapid.SampledFrom([]float64{0, 0.2}).Draw(r, "min-p"),
			Seed:             rapid.Uint64().Draw(r, "seed"),
		}
		logits := append(rapid.SliceOfN(logit, 10, 60).Draw(r, "logits"), 0)
		prompt := rapid.SliceOf(rapid.IntRange(0, len(logits)-1)).Draw(r, "prompt")
		extra := rapid.IntRange(0, 2).Draw(r, "more than needed")

		ids := make([]int, len(logits))
		for id := range ids {
			ids[id] = id
		}
		slices.SortStableFunc(ids, func(a, b int) int { return cmp.Compare(logits[b], logits[a]) })
		ranked := slices.Sorted(slices.Values(logits))
		slices.Reverse(ranked)

		whole, part := sampler(t, c), sampler(t, c)
		whole.Start(prompt)
		part.Start(prompt)
		for step := range 30 {
			n := min(part.Needs(), len(ids)-extra) + extra
			want, errWhole := whole.Next(logits)
			best := make([]ops.Candidate, n)
			for i := range best {
				best[i] = ops.Candidate{Index: int32(ids[i]), Value: ranked[i]}
			}
			if got, err := part.NextOf(best); got != want || err != nil || errWhole != nil {
				r.Fatalf("step %d chose %d (%v) of the best %d, and %d (%v) of all", step, got, err, n, want, errWhole)
			}
		}
	})
}

func TestABrokenListOfTheBestIsAnError(t *testing.T) {
	for want, logit := range map[string]float32{"token 7 is +Inf": float32(math.Inf(1)), "no logit is finite": negativeInfinity} {
		_, err := sampler(t, Config{}).NextOf([]ops.Candidate{{Index: 7, Value: logit}})
		reference.Refused(t, err, want)
	}
}

func TestTheSeedDecidesTheDraws(t *testing.T) {
	logits := normal(1000, 1)
	with := func(seed uint64) []int {
		return draw(t, Config{Temperature: 1, TopK: 100, TopP: 0.9, Seed: seed}, logits, 20)
	}
	if first := with(1); !slices.Equal(first, with(1)) || slices.Equal(first, with(2)) {
		t.Errorf("seed 1 gave %v and %v, seed 2 %v", first, with(1), with(2))
	}
	if !slices.Equal(logits, normal(1000, 1)) {
		t.Error("sampling changed the logits")
	}
}

func TestBrokenLogitsAreAnError(t *testing.T) {
	for _, c := range []Config{{}, {Temperature: 1, TopK: 3, TopP: 1}, {Temperature: 1, TopP: 1}} {
		for at := range 20 {
			for _, bad := range []float64{math.NaN(), math.Inf(1)} {
				logits := normal(20, 1)
				logits[at] = float32(bad)
				if _, err := sampler(t, c).Next(logits); err == nil || !strings.Contains(err.Error(), fmt.Sprintf("token %d is %v", at, bad)) {
					t.Errorf("%v at %d gave %v", bad, at, err)
				}
			}
		}
		for _, logits := range [][]float32{nil, {negativeInfinity}} {
			if _, err := sampler(t, c).Next(logits); err == nil {
				t.Errorf("%v gave no error", logits)
			}
		}
	}
}

func TestSettingsOutOfRangeAreRefused(t *testing.T) {
	for _, c := range []Config{{Temperature: -1}, {Temperature: math.NaN()}, {Temperature: math.Inf(1)}, {RepeatPenalty: -1}, {MinP: 2}, {TopP: 1.5}, {TopP: math.NaN()},
		{PresencePenalty: math.NaN()}, {FrequencyPenalty: math.Inf(1)}, {Bias: map[int]float64{-1: 0}}, {Bias: map[int]float64{1: math.Inf(1)}},
	} {
		if _, err := New(c); err == nil {
			t.Errorf("%+v was accepted", c)
		}
	}
}

func TestExp2IsAccurate(t *testing.T) {
	for x := 0.0; x > -99; x -= 0.0137 {
		if diff := math.Abs(exp2(x)/math.Exp2(x) - 1); !(diff <= 3e-7) {
			t.Fatalf("exp2(%v) is off by %v", x, diff)
		}
	}
}

func BenchmarkNext(b *testing.B) {
	logits := normal(151_936, 3)
	for _, c := range []Config{{}, {Temperature: 0.8, TopK: 40, TopP: 0.95}, {Temperature: 0.8, TopP: 0.95}, {Temperature: 0.8, TopP: 1}} {
		b.Run(fmt.Sprintf("temp=%v/k=%d/p=%v", c.Temperature, c.TopK, c.TopP), func(b *testing.B) {
			s := sampler(b, c)
			for b.Loop() {
				if _, err := s.Next(logits); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
