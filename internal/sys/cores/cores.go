// Package cores tells how many of the machine's cores have nothing to run.
package cores

import (
	"fmt"
	"io/fs"
	"os"
	"sync"
)

// Idle returns how many cores are idle at this instant, or false where the system does not say. It counts
// all of the machine's, also those that the process may not use, since only their total load is known.
func Idle() (int, bool) { return system().idle() }

var system = sync.OnceValue(func() machine { return newMachine(os.DirFS("/")) })

type machine struct {
	root  fs.FS
	cores int
}

func newMachine(root fs.FS) machine {
	cores, _ := fs.Glob(root, "sys/devices/system/cpu/cpu[0-9]*") // it fails only for a bad pattern
	return machine{root, len(cores)}
}

func (m machine) idle() (int, bool) {
	load, err := fs.ReadFile(m.root, "proc/loadavg")
	if err != nil || m.cores == 0 {
		return 0, false
	}
	var mean float64
	var runnable int
	if _, err := fmt.Sscanf(string(load), "%f %f %f %d/", &mean, &mean, &mean, &runnable); err != nil {
		return 0, false
	}
	return max(m.cores-runnable, 0), true
}
