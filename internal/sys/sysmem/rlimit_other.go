//go:build !linux

package sysmem

import "math"

func withinLimits() (now, lasting int) { return math.MaxInt, math.MaxInt }
