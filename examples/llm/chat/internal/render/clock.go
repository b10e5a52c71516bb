package render

import (
	"regexp"
	"time"

	"github.com/ardanlabs/jinja"
)

var (
	directive = regexp.MustCompile(`%-?.`)
	layouts   = map[string]string{
		"%Y": "2006", "%y": "06", "%m": "01", "%-m": "1", "%d": "02", "%-d": "2", "%B": "January", "%b": "Jan", "%A": "Monday", "%a": "Mon",
		"%H": "15", "%I": "03", "%M": "04", "%S": "05", "%p": "PM", "%%": "%",
	}
)

// strftimeAt returns a strftime_now for which it is always the given time.
func strftimeAt(now time.Time) jinja.Value {
	return jinja.NewCallable("strftime_now", func(args []jinja.Value, k keywords) (jinja.Value, error) {
		return jinja.NewString(directive.ReplaceAllStringFunc(str(call{args, k}.get(0, "format")), func(d string) string {
			return now.Format(layouts[d])
		})), nil
	})
}
