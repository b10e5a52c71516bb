package stress

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/testing/needs"
	"github.com/sluice/sluice/ops"
)

// eachTier is devicetest.Each for every tier and for direct reads, with a new device each time that
// test asks for options: the device that poses as a GPU is lost when a file that it pinned shrinks.
func eachTier(t *testing.T, path string, test func(t *testing.T, want Results, options func() []ops.Option)) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		want, tiers := Resident(t, path, dev), Tiers(dev)
		for _, tier := range append(tiers, Tier{"direct", append(slices.Clone(tiers[0].Options), ops.DirectIO())}) {
			t.Run(tier.Name, func(t *testing.T) {
				test(t, want, func() []ops.Option {
					if info := dev.Info(); info.Kind == device.CPU && !info.Integrated {
						return tier.on(devicetest.Watch(t, devicetest.Delay(devicetest.Discrete(host.New()), 1)))
					}
					return tier.on(dev)
				})
			})
		}
	})
}

// meddle runs the scenario of a copy of the model at path, and calls harm on its weights before the
// named stage. It returns the errors of the stages from there on, for as long as they can go on.
func meddle(t *testing.T, path string, want Results, opts []ops.Option, before string, harm func(weights string)) (errs []error) {
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS(path)))
	weights, yesterday := filepath.Join(dir, "model.safetensors"), time.Now().Add(-24*time.Hour)
	check(t, os.Chtimes(weights, yesterday, yesterday))
	NoLeaks(t, dir, func() {
		s := &Scenario{Path: dir, Options: opts}
		defer s.Close()
		for _, stage := range s.Stages(t) {
			if stage.Name == before {
				harm(weights)
			}
			if err := want.Try(t, stage); err != nil {
				errs = append(errs, errors.Wrap(err, stage.Name), errors.Wrap(want.Try(t, stage), stage.Name+" again"))
				return
			}
		}
	})
	return errs
}

// moments returns the stages before which a file is meddled with.
func moments() []string {
	if testing.Short() {
		return []string{"decode"}
	}
	return []string{"load", "prefill", "decode", "backward"}
}

func TestACheckpointThatChangesInUseIsNamedAndGivesNoResult(t *testing.T) {
	path := Hybrid(t).Save()
	harms := map[string]func(weights string) error{
		"emptied":   func(weights string) error { return os.Truncate(weights, 0) },
		"cut short": func(weights string) error { return os.Truncate(weights, must(os.Stat(weights)).Size()/2) },
		"overwritten": func(weights string) error {
			f := must(os.OpenFile(weights, os.O_WRONLY, 0))
			defer f.Close()
			_, err := f.Write(bytes.Repeat([]byte{0x7f}, int(must(f.Stat()).Size())))
			return err
		},
	}
	eachTier(t, path, func(t *testing.T, want Results, options func() []ops.Option) {
		if strings.HasSuffix(t.Name(), "pinned_file") {
			needs.UnlockedFiles(t)
		}
		for name, harm := range harms {
			for _, moment := range moments() {
				errs := meddle(t, path, want, options(), moment, func(weights string) { check(t, harm(weights)) })
				if len(errs) == 0 {
					t.Errorf("%s before %s: nothing failed", name, moment)
				}
				for i, err := range errs {
					if i > 0 && errors.Is(err, device.ErrContextPoisoned) {
						continue
					}
					if err == nil || !strings.Contains(err.Error(), "model.safetensors") || !strings.Contains(err.Error(), "while in use") {
						t.Errorf("%s before %s: got %v, want an error that names the file and says that it changed", name, moment, err)
					}
				}
			}
		}
	})
}

func TestACheckpointThatIsReplacedOrDeletedInUseStillGivesItsOwnBits(t *testing.T) {
	needs.UnlockedFiles(t)
	path := Hybrid(t).Save()
	replace := func(weights string) error {
		check(t, os.WriteFile(weights+".new", bytes.Repeat([]byte{0x7f}, int(must(os.Stat(weights)).Size())), 0o644))
		return os.Rename(weights+".new", weights)
	}
	eachTier(t, path, func(t *testing.T, want Results, options func() []ops.Option) {
		for i, moment := range moments() {
			harm := []func(string) error{replace, os.Remove}[i%2]
			if errs := meddle(t, path, want, options(), moment, func(weights string) { check(t, harm(weights)) }); len(errs) > 0 {
				t.Errorf("before %s: %v", moment, errs[0])
			}
		}
	})
}
