package devicetest

import (
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/host"
)

func TestWrappersConformInAnyOrder(t *testing.T) {
	for name, wrap := range map[string]func(t *testing.T, d device.Device) device.Device{
		"discrete":              func(_ *testing.T, d device.Device) device.Device { return Discrete(d) },
		"delay":                 func(_ *testing.T, d device.Device) device.Device { return Delay(d, 1) },
		"faulty":                func(t *testing.T, d device.Device) device.Device { return Watch(t, d) },
		"faulty delay discrete": func(t *testing.T, d device.Device) device.Device { return Watch(t, Delay(Discrete(d), 2)) },
		"discrete delay faulty": func(t *testing.T, d device.Device) device.Device { return Discrete(Delay(Watch(t, d), 3)) },
		"each of them twice": func(_ *testing.T, d device.Device) device.Device {
			return Delay(NewFaulty(Discrete(NewFaulty(Delay(Discrete(d), 4)))), 5)
		},
	} {
		t.Run(name, func(t *testing.T) {
			Conformance(t, func(t *testing.T) device.Device { return wrap(t, host.New()) })
		})
	}
}
