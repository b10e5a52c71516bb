package lora_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/moe/lora"
)

const configFile, tensorsFile = "adapter_config.json", "adapter_model.safetensors"

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func baseOf(t *testing.T, family string) lora.Base {
	ckpt := must(checkpoint.Open(reference.Path(t, "models", family, "model.gguf")))
	defer ckpt.Close()
	return must(llm.AdapterBase(ckpt))
}

func open(t *testing.T, dir string, base lora.Base) lora.Adapters {
	t.Helper()
	f, err := lora.Open(dir, base)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { check(f.Close()) })
	return f.Adapters
}

// change returns Scale·B·A for each expert in turn.
func change(a moe.Adapter) (all []float32) {
	for expert := range a.Experts {
		first, second := must(a.Read(expert, moe.AdapterA)), must(a.Read(expert, moe.AdapterB))
		for i := range a.Outputs * a.Inputs {
			sum := 0.0
			for r := range a.Rank {
				sum += float64(second[i/a.Inputs*a.Rank+r] * first[r*a.Inputs+i%a.Inputs])
			}
			all = append(all, float32(a.Scale*sum))
		}
	}
	return all
}

func wantSame(t *testing.T, got, want lora.Adapters) {
	t.Helper()
	if len(want) == 0 || !maps.EqualFunc(got, want, func(a, b moe.Adapter) bool { return reference.Error(change(a), change(b)) <= 1e-6 }) {
		t.Error("the adapters differ")
	}
}

type tensor struct {
	shape  []int
	values []float32
}

// A folder is one of PEFT's, to be edited.
type folder struct {
	config  map[string]any
	tensors map[string]tensor
}

func qwenFolder(t *testing.T) folder {
	dir, f := reference.Path(t, "lora", "qwen3_moe", "adapter"), folder{tensors: map[string]tensor{}}
	check(json.Unmarshal(must(os.ReadFile(filepath.Join(dir, configFile))), &f.config))
	file := reference.Open(t, filepath.Join(dir, tensorsFile))
	for _, x := range file.Tensors {
		f.tensors[x.Name] = tensor{x.Shape, file.Floats(x.Name)}
	}
	return f
}

func (f folder) save(t *testing.T) string {
	dir, header := t.TempDir(), &safetensors.Header{}
	for name, x := range f.tensors {
		header.Tensors = append(header.Tensors, safetensors.Tensor{Name: name, DType: safetensors.F32, Shape: x.shape})
	}
	var file bytes.Buffer
	check(safetensors.Write(&file, header, func(x safetensors.Tensor, w io.Writer) error {
		_, err := w.Write(reference.Bytes(f.tensors[x.Name].values))
		return err
	}))
	check(os.WriteFile(filepath.Join(dir, tensorsFile), file.Bytes(), 0o600))
	check(os.WriteFile(filepath.Join(dir, configFile), must(json.Marshal(f.config)), 0o600))
	return dir
}

const layer0 = "base_model.model.model.layers.0."

func TestWhatIsSavedOpensTheSame(t *testing.T) {
	for _, family := range []string{"qwen3_5_moe", "glm4_moe", "granitemoe", "gemma4"} {
		base := baseOf(t, family)
		all := open(t, reference.Path(t, "lora", family+"-all", "adapter"), base)
		for _, words := range [][]string{{"all", "router"}, {"down_proj"}, {"gate_up_proj"}, {"layers.1.mlp.experts.down_proj", "o_proj"}} {
			targets, err := base.Select(words...)
			if err != nil {
				continue // the family has another name for its experts
			}
			some, dir := lora.Adapters{}, filepath.Join(t.TempDir(), "new")
			for _, target := range targets {
				some[target.Name] = all[target.Name]
			}
			check(lora.Save(dir, "run", base, some))
			wantSame(t, open(t, dir, base), some)
			wantSame(t, open(t, filepath.Join(dir, tensorsFile), base), some)
		}
	}
}

func TestExpertsThatWereModulesBecomeOneAdapter(t *testing.T) {
	f := folder{map[string]any{"peft_type": "LORA", "r": 2, "lora_alpha": 6, "rank_pattern": map[string]int{`3\.w3`: 1}}, map[string]tensor{}}
	base := baseOf(t, "mixtral")
	target := must(base.Select("layers.0.mlp.experts.gate_up_proj"))[0]
	want := make([]float32, target.Experts*target.Outputs*target.Inputs)
	for _, m := range []struct {
		name               string
		expert, half, rank int
	}{{"w1", 0, 0, 2}, {"w3", 0, 1, 2}, {"w3", 3, 1, 1}} {
		a, b := make([]float32, m.rank*target.Inputs), make([]float32, target.Outputs/2*m.rank)
		for i := range a {
			a[i], b[i%len(b)] = float32(i%7+m.half), float32(i%5-m.expert)
		}
		stem := fmt.Sprintf("%sblock_sparse_moe.experts.%d.%s.lora_", layer0, m.expert, m.name)
		f.tensors[stem+"A.weight"], f.tensors[stem+"B.weight"] = tensor{[]int{m.rank, target.Inputs}, a}, tensor{[]int{target.Outputs / 2, m.rank}, b}
		copy(want[(2*m.expert+m.half)*target.Outputs/2*target.Inputs:], change(must(moe.NewAdapter(m.rank, 6/float64(m.rank), a, b))))
	}
	if got := change(open(t, f.save(t), base)[target.Name]); !slices.Equal(got, want) {
		t.Errorf("the change is off by %.3g", reference.Error(got, want))
	}
}

func TestAParameterIsKnownByItsShapeAndItsOwnName(t *testing.T) {
	base, f := baseOf(t, "qwen3_moe"), folder{tensors: map[string]tensor{}}
	f.config = map[string]any{
		"peft_type": "LORA", "r": 1, "lora_alpha": 2, "alpha_pattern": map[string]int{"q_proj": 3, "q_proj.weight": 5, "gate_up_proj": 7},
		"target_modules": []string{"down_proj"}, "target_parameters": []string{"q_proj.weight", "experts.gate_up_proj"},
	}
	targets := must(base.Select("layers.0.self_attn.q_proj", "layers.0.mlp.experts.gate_up_proj"))
	for i, stem := range []string{"self_attn.q_proj", "mlp.experts"} {
		n, inputs, outputs := targets[i].Experts, targets[i].Inputs, targets[i].Outputs
		f.tensors[layer0+stem+".lora_A.weight"] = tensor{[]int{n, inputs}, make([]float32, n*inputs)}
		f.tensors[layer0+stem+".lora_B.weight"] = tensor{[]int{outputs, n}, make([]float32, outputs*n)}
	}
	adapters := open(t, f.save(t), base)
	if query, experts := adapters[targets[0].Name].Scale, adapters[targets[1].Name].Scale; query != 5 || experts != 7 {
		t.Errorf("the scales are %v and %v, want 5 and 7", query, experts)
	}
}

func TestGLMTakesAnAdapterFromAGGUFThatCallsItDeepSeek(t *testing.T) {
	base, dir := baseOf(t, "deepseek_v3"), t.TempDir()
	adapters := lora.New(must(base.Select("o_proj")), 1, 1, 0)
	check(lora.Save(dir, "run", base, adapters))
	base.Family, base.Name = "glm4_moe_lite", "zai-org/GLM-4.7-Flash"
	if got := open(t, dir, base); len(got) != len(adapters) {
		t.Errorf("%d of %d adapters were read", len(got), len(adapters))
	}
}

func TestNumbersMayBeSpelledAsOtherToolsSpellThem(t *testing.T) {
	base, f := baseOf(t, "qwen3_moe"), qwenFolder(t)
	want := open(t, f.save(t), base)
	rank, alpha := json.Number(fmt.Sprintf("%.1f", f.config["r"])), fmt.Sprint(f.config["lora_alpha"])
	maps.Copy(f.config, map[string]any{
		"r": rank, "lora_alpha": alpha, "lora_dropout": nil, "use_rslora": nil,
		"rank_pattern": map[string]json.Number{"q_proj": rank}, "alpha_pattern": map[string]string{"v_proj": alpha},
	})
	wantSame(t, open(t, f.save(t), base), want)
}

func TestWhatCannotBeHonouredIsRefusedByName(t *testing.T) {
	base, a := baseOf(t, "qwen3_moe"), layer0+"self_attn.q_proj.lora_A.weight"
	set := func(key string, value any) func(folder) { return func(f folder) { f.config[key] = value } }
	add := func(name string) func(folder) { return func(f folder) { f.tensors[name] = f.tensors[a] } }
	for phrase, edit := range map[string]func(folder){
		"use_dora":                          set("use_dora", true),
		"modules_to_save":                   set("modules_to_save", []string{"lm_head"}),
		`bias = "all"`:                      set("bias", "all"),
		"pissa":                             set("init_lora_weights", "pissa"),
		"layer_replication":                 set("layer_replication", [][]int{{0, 2}}),
		"from_the_future":                   set("from_the_future", 3),
		"IA3":                               set("peft_type", "IA3"),
		"SEQ_CLS":                           set("task_type", "SEQ_CLS"),
		"another rank":                      set("r", 4),
		"r = 0 is not a whole":              set("r", 0),
		"r = 8.5 is not a whole":            set("r", 8.5),
		"lora_alpha = null is not a number": set("lora_alpha", nil),
		`use_rslora = "yes" is not true or false`:     set("use_rslora", "yes"),
		`gives "q_proj" a value that is not a whole`:  set("rank_pattern", map[string]float64{"q_proj": 8.5}),
		`gives "q_proj" a value that is not a number`: set("alpha_pattern", map[string]any{"q_proj": nil}),
		"alpha_pattern = [1] is not an object":        set("alpha_pattern", []int{1}),
		`pattern "("`:                                 set("rank_pattern", map[string]int{"(": 2}),
		"openai/gpt-oss-20b":                          set("base_model_name_or_path", "openai/gpt-oss-20b"),
		"lm_head":                                     add("base_model.model.lm_head.lora_A.weight"),
		"no place for":                                add(strings.Replace(a, "layers.0", "layers.9", 1)),
		"for the same matrix":                         add(strings.Replace(a, "lora_A", "lora_A.default", 1)),
		"lacks its other half":                        func(f folder) { delete(f.tensors, a) },
		"NaN":                                         func(f folder) { f.tensors[a].values[5] = float32(math.NaN()) },
		"layers.1.self_attn.q_proj": func(f folder) {
			maps.DeleteFunc(f.tensors, func(name string, _ tensor) bool { return strings.Contains(name, "layers.1") })
		},
	} {
		f := qwenFolder(t)
		edit(f)
		_, err := lora.Open(f.save(t), base)
		reference.Refused(t, err, phrase)
	}
}

func TestWhatChangesNothingIsPassedOver(t *testing.T) {
	base, f := baseOf(t, "qwen3_moe"), qwenFolder(t)
	maps.Copy(f.config, map[string]any{"lora_dropout": 0.05, "from_the_future": nil, "base_model_name_or_path": "/home/gemma/Qwen3-DeepSeek-Distill"})
	f.tensors["base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight"] = tensor{[]int{1, 1}, []float32{1}}
	wantSame(t, open(t, f.save(t), base), open(t, reference.Path(t, "lora", "qwen3_moe", "adapter"), base))
}

func TestASaveIsCheckedAndReplacesOnlyItsOwnRun(t *testing.T) {
	base, dir := baseOf(t, "qwen3_moe"), t.TempDir()
	adapters := lora.New(must(base.Select("q_proj", "experts")), 2, 4, 1)
	check(os.WriteFile(filepath.Join(dir, ".partial-"+tensorsFile+"-LEFT"), nil, 0o600))
	check(lora.Save(dir, "one", base, adapters))
	check(lora.Save(dir, "one", base, adapters))
	if entries := must(os.ReadDir(dir)); len(entries) != 2 {
		t.Errorf("the folder holds %v", entries)
	}
	reference.Refused(t, lora.Save(dir, "two", base, adapters), "another run")
	reference.Refused(t, lora.Save(qwenFolder(t).save(t), "one", base, adapters), "another run")
	reference.Refused(t, lora.Save(reference.Path(t, "models", "qwen3_moe", "hf"), "one", base, adapters), "config.json")
	_, err := lora.Open(dir, baseOf(t, "gpt_oss"))
	reference.Refused(t, err, "another model", "qwen3_moe")

	path := filepath.Join(dir, tensorsFile)
	data := must(os.ReadFile(path))
	data[len(data)-3] ^= 1
	check(os.WriteFile(path, data, 0o600))
	_, err = lora.Open(dir, base)
	reference.Refused(t, err, "damaged", "layers.1.self_attn.q_proj.lora_B")
}

func TestNewAdaptersChangeNothingAndDifferByExpert(t *testing.T) {
	a := lora.New(must(baseOf(t, "qwen3_moe").Select("down_proj")), 4, 8, 1)["layers.1.mlp.experts.down_proj"]
	first, second, bound := must(a.Read(0, moe.AdapterA)), must(a.Read(1, moe.AdapterA)), float32(1/math.Sqrt(float64(a.Inputs)))
	if slices.Equal(first, second) || slices.Max(first) > bound || slices.Min(first) > -bound/2 || slices.Max(change(a)) != 0 || a.Scale != 2 {
		t.Errorf("A starts as %v, with a scale of %v", first, a.Scale)
	}
}

func TestAWideNewAdapterReadsTheSameInPieces(t *testing.T) {
	a := lora.New([]lora.Target{{Name: "wide", Inputs: 1 << 17, Outputs: 1, Experts: 1}}, 1, 1, 0)["wide"]
	whole, piece := reference.Bytes(must(a.Read(0, moe.AdapterA))), make([]byte, 10)
	middle := len(whole) / 2
	if check(a.Source.ReadExpert(0, moe.AdapterA, middle-3, piece)); !bytes.Equal(piece, whole[middle-3:][:10]) || bytes.Equal(whole[:middle], whole[middle:]) {
		t.Error("a piece differs from the whole, or the values repeat")
	}
}
