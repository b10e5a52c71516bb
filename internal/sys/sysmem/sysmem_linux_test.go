package sysmem

import (
	"testing"
	"testing/fstest"
)

func TestTheTightestLimitCountsAndThePageCacheIsFree(t *testing.T) {
	const v2, v1 = "sys/fs/cgroup/", "sys/fs/cgroup/memory/"
	for name, c := range map[string]struct {
		files       map[string]string
		free, total int
	}{
		"no control groups": {nil, 600 << 10, 1000 << 10},
		"v2 without a limit": {map[string]string{
			"proc/self/cgroup": "0::/a\n", v2 + "a/memory.max": "max\n", v2 + "a/memory.current": "5\n",
		}, 600 << 10, 1000 << 10},
		"v2 with a limit on the parent": {map[string]string{
			"proc/self/cgroup": "0::/a/b\n", v2 + "a/b/memory.max": "9000\n", v2 + "a/memory.max": "5000\n",
			v2 + "a/memory.current": "4000\n", v2 + "a/memory.stat": "file 3000\nactive_file 1000\ninactive_file 500\n",
		}, 2500, 5000},
		"v2 over its soft limit": {map[string]string{
			"proc/self/cgroup": "0::/\n", v2 + "memory.high": "5000\n", v2 + "memory.current": "6000\n",
		}, 0, 5000},
		"v1 in a container": {map[string]string{
			"proc/self/cgroup": "5:cpu:/x\n4:blkio,memory:/docker/1\n", v1 + "memory.limit_in_bytes": "8000\n",
			v1 + "x/memory.limit_in_bytes": "1\n", v1 + "memory.usage_in_bytes": "7000\n", v1 + "memory.stat": "total_inactive_file 2000\n",
		}, 3000, 8000},
		"v1 without a limit": {map[string]string{
			"proc/self/cgroup": "4:memory:/\n", v1 + "memory.limit_in_bytes": "9223372036854771712\n",
		}, 600 << 10, 1000 << 10},
	} {
		root := fstest.MapFS{"proc/meminfo": {Data: []byte("MemTotal: 1000 kB\nMemFree: 10 kB\nMemAvailable: 600 kB\n")}}
		for file, text := range c.files {
			root[file] = &fstest.MapFile{Data: []byte(text)}
		}
		if free, total, err := availableIn(root); err != nil || free != c.free || total != c.total {
			t.Errorf("%s: got %d of %d bytes (%v), want %d of %d", name, free, total, err, c.free, c.total)
		}
	}
}

func TestAMissingProcIsAnError(t *testing.T) {
	if _, _, err := availableIn(fstest.MapFS{}); err == nil {
		t.Error("no error")
	}
}
