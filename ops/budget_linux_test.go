//go:build !gpu

package ops_test

import (
	"os"
	"os/exec"
	"runtime"
	"testing"

	"github.com/sluice/sluice/ops"
)

func TestAnAutomaticBudgetLoadsUnderUlimitAndLeavesGoRoomToGrow(t *testing.T) {
	const inChild = "SLUICE_TEST_UNDER_ULIMIT"
	if testing.Short() {
		t.Skip("the race detector cannot start under such limits")
	}
	if os.Getenv(inChild) == "" {
		for _, limit := range []string{"-d 800000", "-v 3200000"} {
			child := exec.CommandContext(t.Context(), "sh", "-c", "ulimit "+limit+` && exec "$0" "$1"`, must(os.Executable()), "-test.run=^"+t.Name()+"$")
			child.Env = append(os.Environ(), inChild+"=1", "GOMAXPROCS=2")
			if out, err := child.CombinedOutput(); err != nil {
				t.Errorf("under ulimit %s: %v\n%.2000s", limit, err, out)
			}
		}
		return
	}
	rt := must(ops.NewRuntime(ops.DeviceName("cpu")))
	defer rt.Close()
	for _, l := range untouchedLayers(8 << 30) {
		must(rt.NewMoE(l))
	}
	check(t, rt.Prepare(t.Context(), nil))
	if arena := rt.Stats().ArenaBytes; arena < 100<<20 {
		t.Errorf("the arena has only %d bytes", arena)
	}
	runtime.KeepAlive(make([]byte, 128<<20))
}
