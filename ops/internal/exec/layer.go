package exec

import (
	"cmp"
	"os"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/moe"
)

// A Layer is a [moe.Layer] whose router and shared expert are on the device.
type Layer struct {
	Hidden  int
	Routing kernel.Routing // all zero without routed experts

	index         int // among the cache's layers
	ffn           kernel.FFN
	adapters      ffnAdapters
	exact         bool
	cached        memory.Layer
	checked       *checker   // optional
	trained       *trainable // optional
	router        Weight     // optional
	selectionBias device.Ptr
	expertScales  device.Ptr
	shared        *shared
}

type shared struct {
	ffn      kernel.FFN
	slot     device.Ptr
	gate     Weight // optional
	adapters ffnAdapters
}

// LoadLayer loads the dense parts of a valid layer. If the run succeeds, the layer can be used.
func LoadLayer(r *Run, m moe.Layer) *Layer {
	l := &Layer{Hidden: m.Hidden, exact: r.core.cfg.Exact}
	if m.Shared != nil {
		l.shared = loadShared(r, m.Shared, m.Hidden)
	}
	if m.Experts == 0 {
		return l
	}
	l.Routing = routing(m)
	l.cached = cacheLayer(m)
	l.ffn = newFFN(r, m.FFN, m.Hidden, l.cached.Slot)
	if source, ok := m.Source.(moe.CheckedSource); ok {
		l.checked = r.core.checkerOf(source)
	}
	l.trained = trainableOf(m.Source)
	if l.trained != nil && (m.FFN.Up != moe.F32 || m.FFN.Down != moe.F32 || !m.FFN.Plain && m.FFN.Gate != moe.F32) {
		r.Fail(errors.New("trainable experts must be float32"))
	}
	if m.Router.Weight.Data != nil {
		l.router = loadExact(r, m.Router.Weight, m.Router.Bias)
	}
	l.selectionBias, l.expertScales = keepFloats(r, m.Router.SelectionBias), keepFloats(r, m.Router.ExpertScales)
	r.Fail(r.core.cfg.Recorder.accepts(l))
	r.AtEnd(func(ok bool) {
		if ok {
			r.core.experts.add(l)
		}
	})
	return l
}

// HasRouter reports whether the layer can route by itself.
func (l *Layer) HasRouter() bool { return l.Routing.Experts == 0 || l.router.Data != 0 }

func loadShared(r *Run, m *moe.Shared, hidden int) *shared {
	layout := slotLayout(m.FFN, hidden)
	s := &shared{ffn: newFFN(r, m.FFN, hidden, layout), slot: keep(r, layout.Size())}
	for part := range moe.Parts {
		r.Write(s.slot.Add(layout.Offset(int(part))), m.FFN.Size(hidden, part), func(at int, piece []byte) error {
			return errors.Wrap(m.Source.ReadExpert(0, part, at, piece), "reading the shared expert")
		})
	}
	if m.Gate.Data != nil {
		s.gate = loadExact(r, m.Gate, nil)
	}
	return s
}

var (
	scorings  = [...]kernel.Scoring{moe.Softmax: kernel.SoftmaxScores, moe.Sigmoid: kernel.SigmoidScores, moe.SqrtSoftplus: kernel.SqrtSoftplusScores}
	functions = [...]kernel.Function{
		moe.SiLU:          kernel.SiLU,
		moe.GELU:          kernel.GELU,
		moe.GELUTanh:      kernel.GELUTanh,
		moe.ReLU:          kernel.ReLU,
		moe.ClampedSwiGLU: kernel.ClampedSwiGLU,
		moe.ClampedSiLU:   kernel.ClampedSiLU,
	}
)

// Function returns the kernels' name for a valid activation.
func Function(a moe.Activation) kernel.Function { return functions[a] }

func routing(m moe.Layer) kernel.Routing {
	r := m.Router
	return kernel.Routing{
		Experts: m.Experts, TopK: r.TopK,
		Scoring: scorings[r.Scoring], Normalize: r.Normalize, Scale: cmp.Or(r.Scale, 1),
		Groups: r.Groups, TopGroups: r.TopGroups, GroupBest: r.GroupBest,
	}
}

func newFFN(r *Run, f moe.FFN, hidden int, layout memory.SlotLayout) kernel.FFN {
	place := func(t moe.Type, rows, cols int, matrix, bias, scales moe.Part) kernel.Projection {
		r.core.experts.expect(t)
		p := kernel.Projection{Type: t, Rows: rows, Cols: cols, Offset: layout.Offset(int(matrix)), BiasOffset: -1}
		if f.Biased {
			p.BiasOffset = layout.Offset(int(bias))
		}
		if quant.Apart(t) {
			p.ScalesOffset = layout.Offset(int(scales))
		}
		return p
	}
	ffn := kernel.FFN{
		Up:         place(f.Up, f.Width, hidden, moe.Up, moe.UpBias, moe.UpScales),
		Down:       place(f.Down, hidden, f.Width, moe.Down, moe.DownBias, moe.DownScales),
		Gated:      !f.Plain,
		Activation: kernel.Activation{Function: functions[f.Activation], Alpha: f.Alpha, Limit: f.Limit},
	}
	if ffn.Gated {
		ffn.Gate = place(f.Gate, f.Width, hidden, moe.Gate, moe.GateBias, moe.GateScales)
	}
	return ffn
}

// slotLayout numbers a slot's parts as package moe does.
func slotLayout(f moe.FFN, hidden int) memory.SlotLayout {
	var sizes [moe.Parts]int
	for part := range sizes {
		sizes[part] = f.Size(hidden, moe.Part(part))
	}
	return memory.NewSlotLayout(sizes[:]...)
}

// cacheLayer describes a layer's routed experts to the cache, which deals only in bytes.
func cacheLayer(m moe.Layer) memory.Layer {
	l := memory.Layer{Experts: m.Experts, Slot: slotLayout(m.FFN, m.Hidden), Source: partReader{m.Source}}
	if file, ok := m.Source.(moe.FileSource); ok {
		l.Extent = func(expert, part int) (*os.File, int64) { return file.Extent(expert, moe.Part(part)) }
	}
	if versioned, ok := m.Source.(moe.VersionedSource); ok {
		l.Version = versioned.Version
	}
	return l
}

type partReader struct{ source moe.Source }

func (p partReader) ReadPart(expert, part, offset int, dst []byte) error {
	return p.source.ReadExpert(expert, moe.Part(part), offset, dst)
}
