// Package sysmem reports how much RAM the process can still use.
package sysmem

import "github.com/pkg/errors"

// Available returns the bytes that the process could take without swapping or being killed, and
// the most it could ever have. Both honour control group limits. The page cache counts as free,
// since the system gives it up on demand, and so does memory that is mapped but not yet touched.
func Available() (free, total int, err error) {
	free, total, err = available()
	return free, total, errors.Wrap(err, "finding the available RAM")
}
