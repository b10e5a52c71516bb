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
	for at := range 35 {
		logits := normal(37, 1)
		logits[at], logits[36], logits[35] = 9, 9, negativeInfinity
		for _, c := range []Config{{}, {Temperature: 5, TopK: 1}, {Temperature: 5, TopP: 1e-9}} {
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
	for c, want := range map[Config][]float64{
		{Temperature: 1}:                     {0, 0.1, 0.4, 0.2, 0.3},
		{Temperature: 0.5}:                   {0, 1. / 30, 16. / 30, 4. / 30, 9. / 30},
		{Temperature: 1e-320}:                {0, 0, 1, 0, 0},
		{Temperature: 1e300}:                 {0, 0.25, 0.25, 0.25, 0.25},
		{Temperature: 1, TopK: 2}:            {0, 0, 4. / 7, 0, 3. / 7},
		{Temperature: 1, TopK: 99, TopP: 1}:  {0, 0.1, 0.4, 0.2, 0.3},
		{Temperature: 1, TopP: 0.75}:         {0, 0, 4. / 9, 2. / 9, 3. / 9},
		{Temperature: 1, TopK: 3, TopP: .75}: {0, 0, 4. / 7, 0, 3. / 7},
	} {
		const n = 40_000
		got := make([]float64, len(logits))
		for _, id := range draw(t, c, logits, n) {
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
	byRank := func(a, b candidate) int { return cmp.Or(cmp.Compare(b.value, a.value), cmp.Compare(a.id, b.id)) }
	rapid.Check(t, func(t *rapid.T) {
		var values []float32
		var all []candidate
		for id, v := range rapid.SliceOfN(rapid.IntRange(1, 12), 1, 200).Draw(t, "values") { // small integers: ties, and exact sums
			values, all = append(values, float32(v)), append(all, candidate{int32(id), float32(v)})
		}
		sorted := slices.SortedFunc(slices.Values(all), byRank)

		k := rapid.IntRange(1, len(all)).Draw(t, "k")
		got := (&Sampler{config: Config{TopK: k}}).topK(values)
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
	for _, c := range []Config{{}, {Temperature: 1, TopK: 3}} {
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
	for _, c := range []Config{{Temperature: -1}, {Temperature: math.NaN()}, {Temperature: math.Inf(1)}, {TopK: -1}, {TopP: 1.5}, {TopP: math.NaN()}} {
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
	for _, c := range []Config{{}, {Temperature: 0.8, TopK: 40, TopP: 0.95}, {Temperature: 0.8, TopP: 0.95}, {Temperature: 0.8}} {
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
