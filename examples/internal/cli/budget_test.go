package cli

import "testing"

func FuzzBudget(f *testing.F) {
	for _, seed := range []string{" AUTO ", "0", "512 MiB", "1.5g", "12.5 %", "-0%", "1e2%", "nan%", "8EiB", "1,5GB", "1.2.3"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var b, again Budget
		if b.Set(text) != nil {
			return
		}
		if b.bytes < 0 || !(b.share >= 0 && b.share <= 1) {
			t.Errorf("%q became %+v", text, b)
		}
		if err := again.Set(b.String()); b.bytes < 1<<62 && (err != nil || again.kind != b.kind) {
			t.Errorf("%q prints as %q, which reads as %+v, %v", text, b.String(), again, err)
		}
	})
}
