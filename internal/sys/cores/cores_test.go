package cores

import (
	"testing"
	"testing/fstest"
)

func TestIdleCoresAreThoseWithoutARunnableThread(t *testing.T) {
	for _, c := range []struct {
		load  string
		names []string
		idle  int
		known bool
	}{
		{"9.50 0.31 0.10 1/213 4077\n", []string{"cpu0", "cpu1", "cpu10", "cpufreq", "cpuidle"}, 2, true},
		{"0.00 0.00 0.00 7/213 4077\n", []string{"cpu0", "cpu1"}, 0, true},
		{"0.00 0.00 0.00 1/213 4077\n", nil, 0, false},
		{"", []string{"cpu0"}, 0, false},
	} {
		root := fstest.MapFS{"proc/loadavg": {Data: []byte(c.load)}}
		for _, name := range c.names {
			root["sys/devices/system/cpu/"+name+"/online"] = &fstest.MapFile{}
		}
		if idle, known := newMachine(root).idle(); idle != c.idle || known != c.known {
			t.Errorf("%q on %v: %d idle, known %t; want %d, %t", c.load, c.names, idle, known, c.idle, c.known)
		}
	}
}
