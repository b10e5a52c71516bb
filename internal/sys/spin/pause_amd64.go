package spin

// pause leaves the core to its other hardware thread, which may be the one that is awaited.
func pause()
