package ops

import (
	"cmp"
	"reflect"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
)

// checkOptions finds options of the tape that would have it touch device values.
func (s *schedule) checkOptions(tape gorgonia.VM) error {
	if len(s.resident) == 0 {
		return nil
	}
	const watchRemedy = "leave it out, and check the result of ops.Download instead"
	refuse := func(name string, opt gorgonia.VMOpt, list, remedy string, touched func(*gorgonia.Node) bool) error {
		if runFlags(tape)&flagOf(opt) == 0 {
			return nil
		}
		for _, n := range s.resident {
			if touched(n) && covers(tape, list, n) {
				return errors.Errorf("%s would read the device value %s from the host: %s", name, n.Name(), remedy)
			}
		}
		return nil
	}
	always := func(*gorgonia.Node) bool { return true }
	return cmp.Or(
		refuse("WithNaNWatch", gorgonia.WithNaNWatch(), "", watchRemedy, always),
		refuse("WithInfWatch", gorgonia.WithInfWatch(), "", watchRemedy, always),
		refuse("TraceExec", gorgonia.TraceExec(), "watchNodes", "name the host nodes to trace in WithWatchlist", always),
		refuse("BindDualValues", gorgonia.BindDualValues(), "bindNodesDV", "pass it the trainable nodes only",
			func(n *gorgonia.Node) bool { return n.Deriv() != nil }),
	)
}

// A TapeMachine does not tell which options it was given, so these functions read its fields.

func runFlags(tape gorgonia.VM) uint64 {
	return reflect.ValueOf(tape).Elem().FieldByName("runFlags").Uint()
}

// flagOf returns the bit that opt sets in runFlags.
func flagOf(opt gorgonia.VMOpt) uint64 {
	blank := reflect.New(reflect.TypeOf(gorgonia.NewTapeMachine).Out(0).Elem()).Interface().(gorgonia.VM)
	opt(blank)
	return runFlags(blank)
}

// covers reports whether the tape's list of nodes includes n. An empty or unnamed list has them all.
func covers(tape gorgonia.VM, list string, n *gorgonia.Node) bool {
	nodes := reflect.ValueOf(tape).Elem().FieldByName(list)
	if !nodes.IsValid() || nodes.Len() == 0 {
		return true
	}
	for i := range nodes.Len() {
		if nodes.Index(i).Pointer() == reflect.ValueOf(n).Pointer() {
			return true
		}
	}
	return false
}
