package cli

import "testing"

func TestSizesAreReadAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]Budget{
		" AUTO ": {}, "0": {kind: fixed, bare: true}, "4096": {kind: fixed, bytes: 4096, bare: true},
		"512MiB": {kind: fixed, bytes: 512 << 20}, "512 mib": {kind: fixed, bytes: 512 << 20},
		"4GB": {kind: fixed, bytes: 4e9}, " 1.5 g ": {kind: fixed, bytes: 1.5e9},
		"25%": {kind: share, share: 0.25}, "12.5 %": {kind: share, share: 0.125}, "0%": {kind: share},
	} {
		got := Budget{kind: share, share: 1}
		if err := got.Set(text); err != nil || got != want {
			t.Errorf("%q is %+v, %v; want %+v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "lots", "-1", "-5%", "101%", "nan%", "%", "0.25", "GB", "1,5GB", "4 parsecs", "15EiB", "99999EB"} {
		if err := new(Budget).Set(text); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func TestCountsAreReadAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]int{"8192": 8192, "8k": 8192, " 8 K ": 8192, "8,192": 8192, "8 192": 8192, "1M": 1 << 20, "010": 10, "-1": -1} {
		if got, err := ParseCount(text); got != want || err != nil {
			t.Errorf("%q is %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "k", "8.192", "1,5k", "8GB", "9999999999999999m"} {
		if got, err := ParseCount(text); err == nil {
			t.Errorf("%q was taken for %d", text, got)
		}
	}
}

func TestAModelInTheHubCacheIsNamedAfterItsRepository(t *testing.T) {
	for path, want := range map[string]string{"hub/models--ibm--granite-3/snapshots/0da7/": "ibm/granite-3", "a/b.gguf": "b.gguf"} {
		if got := nameOf(path); got != want {
			t.Errorf("%s is named %q, want %q", path, got, want)
		}
	}
}
