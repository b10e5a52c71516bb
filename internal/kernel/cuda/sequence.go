package cuda

// sequenceModules are the modules that Prepare loads for every model.
var sequenceModules []string

// lowerSequence lowers or delays operation i, and reports whether it did.
func (l *lowering) lowerSequence(int) bool { return false }
