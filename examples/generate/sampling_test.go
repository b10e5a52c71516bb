package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestEachFlagOverridesOneOfTheModelsSettings(t *testing.T) {
	plain := folder(t, "qwen3_moe")
	declaring := folder(t, "qwen3_moe", "generation_config.json",
		`{"eos_token_id": 319, "temperature": 2, "top_k": 9, "top_p": 0.7, "min_p": 0.3, "repetition_penalty": 1.5}`)
	ids := func(path, flags string) []int {
		return results(t, "", append([]string{"-model", path, "-ids", "1 2 3", "-n", "24"}, strings.Fields(flags)...)...)[0].IDs
	}
	const declared = "-temp 2 -top-k 9 -top-p 0.7 -min-p 0.3 -repeat-penalty 1.5 -repeat-last-n -1 "
	own := ids(declaring, "")
	for _, flag := range []string{"", "-temp 0", "-top-k -1", "-top-p 1", "-min-p 1", "-repeat-penalty 1", "-repeat-last-n 1", "-seed 1",
		"-presence-penalty -5", "-frequency-penalty -5", "-logit-bias 7=50",
	} {
		got, want := ids(declaring, flag), ids(plain, declared+flag)
		if !slices.Equal(got, want) || slices.Equal(got, own) != (flag == "") {
			t.Errorf("%q gave %v, want %v; no flag gives %v", flag, got, want, own)
		}
	}
	if got, want := ids(plain, "-temp 2 -top-p 0"), ids(plain, "-temp 0"); !slices.Equal(got, want) {
		t.Errorf("-top-p 0 gave %v, want the greedy %v", got, want)
	}
}

func TestThePenaltyCountsThePrompt(t *testing.T) {
	args := []string{"-prompt", "x, x, x, x, x, x, x, x,", "-n", "1"}
	free, penalised := greedy(t, args...), greedy(t, append(args, "-repeat-penalty", "100")...)
	if !slices.Contains(free.PromptIDs, free.IDs[0]) || slices.Contains(free.PromptIDs, penalised.IDs[0]) {
		t.Errorf("%v was followed by %v, and under a penalty by %v", free.PromptIDs, free.IDs, penalised.IDs)
	}
}

func TestAFlagMendsABadSettingAndALackedOneIsNamed(t *testing.T) {
	path := folder(t, "qwen3_moe", "generation_config.json", `{"top_p": 95, "typical_p": 0.5}`)
	if _, stderr := succeed(t, "", "-model", path, "-n", "1", "-top-p", "0.9"); !strings.Contains(stderr, "typical_p") || !strings.Contains(stderr, "-top-p 0.9") {
		t.Errorf("reported:\n%s", stderr)
	}
}

func TestANewSeedIsToldAndRepeatsItsText(t *testing.T) {
	with := func(seed string) result { return results(t, "", "-temp", "1.5", "-n", "16", "-seed", seed)[0] }
	first, second := with("-1"), with("-1")
	if again := with(fmt.Sprint(first.Seed)); first.Seed == second.Seed || again.Text != first.Text {
		t.Errorf("seeds %d and %d; the first gave %q and then %q", first.Seed, second.Seed, first.Text, again.Text)
	}
}

func TestASeedMayBePaddedWithZeros(t *testing.T) {
	for text, want := range map[string]uint64{"08": 8, "010": 10} {
		if got, err := parseSeed(text); got != want || err != nil {
			t.Errorf("%q is %d, %v; want %d", text, got, err, want)
		}
	}
}
