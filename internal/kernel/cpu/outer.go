package cpu

var fastest = available()[0]

// Outer is [kernel.Outer] for callers outside any device, on their own goroutine. It sets out, whose
// rows have cols values, to gradᵀ·x, or with add adds that to it. The rows of grad and of x, one for
// each token, lie stride values apart.
func Outer(out, grad, x []float32, tokens, cols, stride int, add bool) {
	sums := dense(out, len(out)/cols, cols)
	grads, xs := grid{grad, tokens, sums.rows, stride}, grid{x, tokens, cols, stride}
	for lo := 0; lo < cols; lo += stripCols / 2 {
		hi := min(lo+stripCols/2, cols)
		for t := 0; t < tokens; t += mixedRows {
			end := min(t+mixedRows, tokens)
			fastest.mix(sums.colRange(lo, hi), keepIf(add || t > 0), grads.rowRange(t, end).transposed(), xs.rowRange(t, end).colRange(lo, hi))
		}
	}
}
