package sysmem

import (
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

// A hierarchy names the files in which one version of control groups accounts for memory.
type hierarchy struct {
	mount, controller, usage string
	limits, cache            []string
}

var hierarchies = []hierarchy{
	{
		mount: "sys/fs/cgroup", usage: "memory.current",
		limits: []string{"memory.max", "memory.high"},
		cache:  []string{"active_file", "inactive_file"},
	},
	{
		mount: "sys/fs/cgroup/memory", controller: "memory", usage: "memory.usage_in_bytes",
		limits: []string{"memory.limit_in_bytes"},
		cache:  []string{"total_active_file", "total_inactive_file"},
	},
}

func available() (free, total int, err error) { return availableIn(os.DirFS("/")) }

func availableIn(root fs.FS) (free, total int, err error) {
	info := readTable(root, "proc/meminfo")
	free, total = info["MemAvailable:"]<<10, info["MemTotal:"]<<10
	if total == 0 {
		return 0, 0, errors.New("/proc/meminfo gives no MemTotal")
	}
	for _, h := range hierarchies {
		for _, dir := range h.groups(root) {
			for _, name := range h.limits {
				if limit, ok := readNumber(root, path.Join(dir, name)); ok {
					free, total = min(free, limit-h.used(root, dir)), min(total, limit)
				}
			}
		}
	}
	return max(free, 0), total, nil
}

// groups returns the folders of the process's group and of its ancestors, whose limits all apply.
// A container may see its own group mounted at the top, and the other folders not at all.
func (h hierarchy) groups(root fs.FS) []string {
	dirs := []string{h.mount}
	for line := range strings.Lines(readText(root, "proc/self/cgroup")) {
		entry := strings.SplitN(strings.TrimSpace(line), ":", 3) // id:controllers:path
		if len(entry) != 3 || !slices.Contains(strings.Split(entry[1], ","), h.controller) {
			continue
		}
		for group := path.Join("/", entry[2]); group != "/"; group = path.Dir(group) {
			dirs = append(dirs, h.mount+group)
		}
	}
	return dirs
}

// used returns the bytes charged to a group, less its page cache.
func (h hierarchy) used(root fs.FS, dir string) int {
	used, _ := readNumber(root, path.Join(dir, h.usage))
	stat := readTable(root, path.Join(dir, "memory.stat"))
	for _, key := range h.cache {
		used -= stat[key]
	}
	return max(used, 0)
}

// readText treats a missing file as empty: which of these files exist differs between systems.
func readText(root fs.FS, name string) string {
	text, _ := fs.ReadFile(root, name)
	return string(text)
}

// readNumber reports false for a file that is missing or says "max".
func readNumber(root fs.FS, name string) (int, bool) {
	n, err := strconv.Atoi(strings.TrimSpace(readText(root, name)))
	return n, err == nil
}

// readTable reads lines of a key and a number.
func readTable(root fs.FS, name string) map[string]int {
	table := make(map[string]int)
	for line := range strings.Lines(readText(root, name)) {
		if fields := strings.Fields(line); len(fields) >= 2 {
			table[fields[0]], _ = strconv.Atoi(fields[1])
		}
	}
	return table
}
