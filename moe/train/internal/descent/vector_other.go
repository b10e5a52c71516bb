//go:build !amd64

package descent

func vectorSGD(_, _ []float32, _, _ float32) int { return 0 }

func vectorAdam(_ *Adam[float32], _, _, _, _ []float32) int { return 0 }

func vectorSquares(*partialSums, []float32) int { return 0 }
