package main

import (
	"encoding/json"
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe/checkpoint"
)

// A progress is what a run needs, beside its store, to go on to the same bits. It is the store's note.
type progress struct {
	Run         string            `json:"run"`
	Fingerprint string            `json:"model"`
	Root        string            `json:"root"` // of the adapter's names
	Data        string            `json:"data"` // a digest
	Settings    map[string]string `json:"flags"`
	Started     time.Time         `json:"started"` // which a chat template may print

	// These name the batch to come.
	Epoch int `json:"epoch"`
	Batch int `json:"batch"`
}

// A resumed run takes these flags from its save, unless they are given. The fixed ones cannot change.
var (
	fixedFlags = []string{"rank", "alpha", "targets", "optimizer", "tokens", "seed"}
	keptFlags  = slices.Concat(fixedFlags, []string{"rate", "warmup", "clip", "exact", "every", "ctx"})
)

// fingerprint tells models apart by a tensor that is the same in any format or quantisation.
func fingerprint(ckpt *checkpoint.Checkpoint) (string, error) {
	norm, err := ckpt.Vector("output_norm.weight", ckpt.Config().Hidden)
	return fmt.Sprintf("%08x", crc32.ChecksumIEEE(fmt.Append(nil, norm))), err
}

// end returns the flag that says when to stop.
func (o *options) end() string {
	if o.Given("steps") || o.resumedSteps {
		return "steps"
	}
	return "epochs"
}

func (o *options) kept() map[string]string {
	flags := map[string]string{}
	for _, name := range append(slices.Clone(keptFlags), o.end()) {
		flags[name] = o.set.Lookup(name).Value.String()
	}
	return flags
}

// restore reads a store's note, and takes its flags.
func (o *options) restore(note string) (p progress, err error) {
	if err := json.Unmarshal([]byte(note), &p); err != nil || p.Epoch < 0 || p.Batch < 0 {
		return p, errors.Errorf("%s holds a save of another program's", o.resume)
	}
	names := keptFlags
	if !o.Given("steps") && !o.Given("epochs") {
		_, o.resumedSteps = p.Settings["steps"]
		names = append(slices.Clone(names), o.end())
	}
	for _, name := range names {
		switch now, saved := o.set.Lookup(name).Value, p.Settings[name]; {
		case !o.Given(name):
			if err := now.Set(saved); err != nil {
				return p, errors.Wrapf(err, "the save's -%s", name)
			}
		case now.String() != saved && slices.Contains(fixedFlags, name):
			return p, errors.Errorf("the run in %s has -%s %s, which cannot change: to start another from its adapter, use -lora", o.resume, name, saved)
		}
	}
	return p, o.checkNumbers()
}

func (p progress) note() string {
	text, _ := json.Marshal(p) // which can spell all that it has
	return string(text)
}
