package cpu

import (
	"fmt"
	"iter"

	"github.com/sluice/sluice/internal/kernel"
)

// Backends yields a backend for each instruction set that this processor has, by name.
func Backends(workers int) iter.Seq2[string, kernel.Backend] {
	return func(yield func(string, kernel.Backend) bool) {
		for _, r := range available() {
			if !yield(fmt.Sprint(r), &backend{r, workers}) {
				return
			}
		}
	}
}
