// Package sysmem reports and limits how much RAM the process can still use.
package sysmem

import "github.com/pkg/errors"

// Available returns the bytes that the process could take without swapping or being killed, and
// the most it could ever have. Both honour control group limits. The page cache counts as free,
// since the system gives it up on demand, and so does memory that is mapped but not yet touched.
//
// Under ulimit -d or -v, free is less than [Mappable] by what the Go runtime is likely to take later.
func Available() (free, total int, err error) {
	free, total, err = available()
	_, lasting := withinLimits()
	return min(free, lasting), total, errors.Wrap(err, "finding the available RAM")
}

// Mappable returns the bytes that the process could map now under ulimit -d and -v, and still let
// the Go runtime take its next step: that ends the process when it is refused memory. Without such
// limits the result is math.MaxInt, and costs next to nothing.
func Mappable() int {
	now, _ := withinLimits()
	return now
}
