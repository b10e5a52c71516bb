package saved

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"hash/crc32"
	"io"
	"maps"
	"slices"
	"strconv"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/safetensors"
)

// Prefixes of the names of tensors that are not a layer's weights.
const (
	DensePrefix = "dense."
	StatePrefix = "optimizer."
)

const (
	versionKey, configKey = "format_version", "config_crc32"

	// checksumsName is the last tensor. It has the CRC-32 of the header's bytes and then of each other
	// tensor's, in the file's order, so a save is written in one pass.
	checksumsName  = "crc32"
	checksumsSince = 2 // the version

	chunkBytes = 1 << 20 // are summed and moved while they are in the core's cache
)

// WriteTensors writes a save's model.safetensors, for the given configuration. It takes each
// tensor's bytes from data.
func WriteTensors(w io.Writer, c Config, h safetensors.Header, data func(name string) []byte) error {
	h.Metadata = maps.Clone(h.Metadata)
	h.Metadata[versionKey], h.Metadata[configKey] = strconv.Itoa(Version), c.checksum()
	h.Tensors = append(slices.Clip(h.Tensors), safetensors.Tensor{Name: checksumsName, DType: safetensors.I32, Shape: []int{1 + len(h.Tensors)}})
	var sums []byte
	sum := crc32.NewIEEE()
	return safetensors.Write(io.MultiWriter(w, sum), &h, func(t safetensors.Tensor, w io.Writer) error {
		sums = binary.LittleEndian.AppendUint32(sums, sum.Sum32()) // of what came before t
		sum.Reset()
		bytes := sums
		if t.Name != checksumsName {
			bytes = data(t.Name)
		}
		for chunk := range slices.Chunk(bytes, chunkBytes) {
			if _, err := w.Write(chunk); err != nil {
				return errors.WithStack(err)
			}
		}
		return nil
	})
}

// checksum covers what the configuration means, and not how an editor spells it.
func (c Config) checksum() string {
	text, _ := json.Marshal(c.Layers) // valid layers have no number that JSON lacks
	if len(c.Adapters) > 0 {
		text, _ = json.Marshal(c.Adapters)
	}
	return strconv.FormatUint(uint64(crc32.ChecksumIEEE(text)), 10)
}

// Tensors is a save's model.safetensors, whose header has been read.
type Tensors struct {
	Metadata map[string]string
	List     []safetensors.Tensor // in the file's order

	file    io.ReaderAt
	version int
	sums    map[string]uint32 // nil until Verify, and in a version that has none
}

// ReadTensors reads the header of a file of the given size.
func ReadTensors(file io.ReaderAt, size int64) (*Tensors, error) {
	h, err := safetensors.Read(file, size)
	if err != nil {
		return nil, err
	}
	version, _ := strconv.Atoi(h.Metadata[versionKey])
	if err := CheckVersion(version); err != nil {
		return nil, err
	}
	for _, t := range h.Tensors {
		if size -= t.Size(); size < 0 {
			return nil, errors.New("its tensors overlap")
		}
	}
	slices.SortFunc(h.Tensors, func(a, b safetensors.Tensor) int { return cmp.Compare(a.Offset, b.Offset) })
	return &Tensors{Metadata: h.Metadata, List: h.Tensors, file: file, version: version}, nil
}

// Verify holds the header and the configuration to their checksums, and has [Tensors.Read] and
// [Tensors.Check] hold each tensor to its own. It takes the checksums off the List.
func (f *Tensors) Verify(c Config) error {
	n := len(f.List) - 1
	switch summed := n >= 0 && f.List[n].Name == checksumsName; {
	case !summed && f.version < checksumsSince:
		return nil
	case !summed || f.List[n].Size() != int64(4*len(f.List)):
		return errors.Errorf("the save is damaged: it must end with the tensor %q, of %d checksums", checksumsName, len(f.List))
	}
	sums := make([]uint32, len(f.List))
	if err := binary.Read(io.NewSectionReader(f.file, f.List[n].Offset, f.List[n].Size()), binary.LittleEndian, sums); err != nil {
		return errors.Wrap(err, "reading the checksums")
	}
	if err := f.check("its header", 0, f.List[0].Offset, sums[0]); err != nil {
		return err
	}
	if f.Metadata[configKey] != c.checksum() {
		return errDamaged("config.json")
	}
	f.List, f.sums = f.List[:n], make(map[string]uint32, n)
	for i, t := range f.List {
		f.sums[t.Name] = sums[1+i]
	}
	return nil
}

// Read fills dst, which has the tensor's size.
func (f *Tensors) Read(t safetensors.Tensor, dst []byte) error {
	at, sum := t.Offset, crc32.NewIEEE()
	for chunk := range slices.Chunk(dst, chunkBytes) {
		if _, err := f.file.ReadAt(chunk, at); err != nil {
			return errors.Wrapf(err, "reading tensor %q", t.Name)
		}
		sum.Write(chunk)
		at += int64(len(chunk))
	}
	if f.sums != nil && sum.Sum32() != f.sums[t.Name] {
		return errDamaged("tensor " + strconv.Quote(t.Name))
	}
	return nil
}

// Check is Read for a caller that has no use for the bytes.
func (f *Tensors) Check(t safetensors.Tensor) error {
	if f.sums == nil {
		return nil
	}
	return f.check("tensor "+strconv.Quote(t.Name), t.Offset, t.Size(), f.sums[t.Name])
}

func (f *Tensors) check(what string, offset, size int64, want uint32) error {
	sum := crc32.NewIEEE()
	if _, err := io.Copy(sum, io.NewSectionReader(f.file, offset, size)); err != nil {
		return errors.Wrapf(err, "reading %s", what)
	}
	if sum.Sum32() != want {
		return errDamaged(what)
	}
	return nil
}

func errDamaged(what string) error {
	return errors.Errorf("the save is damaged: %s does not match its checksum", what)
}
