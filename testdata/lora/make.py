"""Writes adapters on everything that can have one, for each family that trains, and what PEFT makes of them.

    pip install torch transformers peft && python make.py

Each goes to FAMILY-all, as PEFT saves it. They have several ranks and alphas, and every other one use_rslora.
"""

import re
import shutil
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

FAMILIES = "qwen3_moe qwen3_5_moe gpt_oss glm4_moe qwen2_moe mixtral olmoe granitemoe deepseek_v3 qwen3_next minimax_m2 gemma4".split()


def load(family: str) -> torch.nn.Module:
    folder = f"../models/{family}/hf"
    options = dict(quantization_config=transformers.Mxfp4Config(dequantize=True)) if family == "gpt_oss" else {}
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager", **options).float()


def configure(model: torch.nn.Module, stabilized: bool) -> peft.LoraConfig:
    in_layer = re.compile(r"model\.(?:language_model\.)?layers\.\d+\.(.+)").fullmatch
    modules = {m[1] for name, module in model.named_modules() if (m := in_layer(name)) and isinstance(module, torch.nn.Linear)}
    parameters = {m[1] for name, _ in model.named_parameters()
                  if (m := in_layer(name)) and re.search(r"experts\.\w+_proj$|\.(gate|router)\.weight$", name)}
    return peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, lora_alpha=3, use_rslora=stabilized, target_modules=sorted(modules), target_parameters=sorted(parameters),
        rank_pattern={r"experts\.\w+_proj": 1, "o_proj": 3}, alpha_pattern={r"layers\.1\..*o_proj": 1, "o_proj": 5})


def write(family: str, stabilized: bool) -> None:
    torch.manual_seed(0)
    base = load(family)
    model = peft.get_peft_model(base, configure(base, stabilized))
    model.peft_config["default"].base_model_name_or_path = family
    trained = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    for p in trained.values():
        p.data = (0.08 * torch.randn_like(p)).bfloat16().float()
    ids = load_file(f"../models/{family}/expected.safetensors")["ids"].long()[None, :20]
    logits = model.eval()(ids, use_cache=False).logits[0]
    loss = torch.nn.functional.cross_entropy(logits[:-1], ids[0, 1:])
    loss.backward()

    folder = Path(f"{family}-all")
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (folder / "adapter/README.md").unlink()
    tensors = folder / "adapter/adapter_model.safetensors"
    save_file({name: t.bfloat16() for name, t in load_file(tensors).items()}, tensors, dict(format="pt"))
    grads = {"grad." + name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}
    save_file(dict(ids=ids[0].int(), logits=logits.detach()[-2:].clone(), loss=loss.detach()[None], **grads), folder / "expected.safetensors")


for i, name in enumerate(FAMILIES):
    write(name, i % 2 == 1)
