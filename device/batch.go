package device

// A Transfer is one copy of a batch.
type Transfer struct {
	Dst, Src Ptr
	Bytes    int
}

// A Batcher is a [Stream] that runs several copies faster together than one by one.
type Batcher interface {
	// CopyBatch is [CopyAll].
	CopyBatch(batch []Transfer) error
}

// CopyAll queues copies that may run in any order, so none may write what another touches. It does
// not keep the slice. After an error, some of them may have been queued.
func CopyAll(s Stream, batch []Transfer) error {
	if b, ok := s.(Batcher); ok {
		return b.CopyBatch(batch)
	}
	for _, t := range batch {
		if err := s.Copy(t.Dst, t.Src, t.Bytes); err != nil {
			return err
		}
	}
	return nil
}
