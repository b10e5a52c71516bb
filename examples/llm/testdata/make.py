"""Writes what transformers makes of the models in options_test.go and published_test.go.

    pip install torch transformers && python make.py

options.jsonl has a line for each model: its configuration, its tensors' shapes and its logits. The
weights are not stored, as both sides compute them.
"""

import json
import types
import zlib

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

BASE = dict(vocab_size=13, hidden_size=72, num_hidden_layers=2, num_attention_heads=3, num_key_value_heads=1,
            intermediate_size=44, num_experts_per_tok=3, max_position_embeddings=512,
            bos_token_id=None, eos_token_id=None, pad_token_id=None)


def rope(kind, **settings):
    return dict(rope_parameters=dict(rope_type=kind, rope_theta=100.0, **settings))


def yarn(**settings):
    return rope("yarn", factor=4.0, original_max_position_embeddings=128, **settings)


def heads(queries, keys, size):
    return dict(num_attention_heads=queries, num_key_value_heads=keys, head_dim=size)


def delta_net(key_heads, value_heads, key_size, value_size, taps):
    return dict(linear_num_key_heads=key_heads, linear_num_value_heads=value_heads, linear_key_head_dim=key_size,
                linear_value_head_dim=value_size, linear_conv_kernel_dim=taps, layer_types=["linear_attention", "full_attention"])


def latent(heads, query_rank, rank, plain, rotary, value):
    return dict(num_attention_heads=heads, num_key_value_heads=heads, q_lora_rank=query_rank, kv_lora_rank=rank,
                qk_nope_head_dim=plain, qk_rope_head_dim=rotary, v_head_dim=value, moe_intermediate_size=8)


def gemma(global_size, **settings):
    return dict(enable_moe_block=True, hidden_size_per_layer_input=0, moe_intermediate_size=8, sliding_window=6,
                global_head_dim=global_size, **settings)


def qwen4(index_heads, index_size, budget, group_size, **settings):
    return dict(indexer_n_heads=index_heads, indexer_kv_heads=1, indexer_head_dim=index_size, indexer_budget=budget,
                indexer_compress_ratio=group_size, moe_intermediate_size=8, shared_expert_intermediate_size=8,
                ngram_vocab_size_base=20, eos_token_id=4, **settings)


CASES = {
    "qwen3_moe/odd widths, biases, tied, window": dict(
        hidden_size=50, moe_intermediate_size=7, num_experts=5, attention_bias=True, tie_word_embeddings=True,
        use_sliding_window=True, sliding_window=4, **heads(5, 1, 24), **rope("linear", factor=2.0)),
    "qwen3_moe/dense layer, heads of 128, YaRN": dict(
        moe_intermediate_size=36, num_experts=20, decoder_sparse_step=2, norm_topk_prob=True, hidden_act="gelu",
        **heads(8, 1, 128), **yarn()),
    "qwen3_5_moe_text/512 experts, top-10, heads of 256": dict(
        hidden_size=64, moe_intermediate_size=8, shared_expert_intermediate_size=32, num_experts=512, num_experts_per_tok=10,
        **heads(4, 2, 256), **delta_net(1, 2, 128, 128, 4), **rope("default", partial_rotary_factor=0.25)),
    "qwen3_5_moe_text/uneven delta net, biases, tied": dict(
        moe_intermediate_size=36, shared_expert_intermediate_size=9, num_experts=6, attention_bias=True, tie_word_embeddings=True,
        **heads(3, 3, 40), **delta_net(2, 6, 8, 24, 2), **yarn(partial_rotary_factor=0.5)),
    "gpt_oss/hidden 2880": dict(
        hidden_size=2880, num_hidden_layers=1, intermediate_size=32, num_local_experts=6, num_experts_per_tok=4,
        sliding_window=8, **heads(8, 1, 64)),
    "gpt_oss/own limit and layer types, no biases": dict(
        num_local_experts=5, swiglu_limit=1.0, attention_bias=False, sliding_window=1,
        layer_types=["full_attention", "sliding_attention"], **heads(6, 2, 16), **yarn(beta_fast=8.0, beta_slow=2.0)),
    "glm4_moe/head norms, two shared experts, twelve heads a key": dict(
        moe_intermediate_size=20, n_routed_experts=12, n_group=3, topk_group=2, n_shared_experts=2, use_qk_norm=True,
        first_k_dense_replace=0, norm_topk_prob=False, routed_scaling_factor=1.5, **heads(12, 1, 96)),
    "qwen2_moe/normalised, dense layer, window, no biases": dict(
        moe_intermediate_size=36, shared_expert_intermediate_size=100, num_experts=60, norm_topk_prob=True, qkv_bias=False,
        mlp_only_layers=[0], use_sliding_window=True, sliding_window=5, max_window_layers=1),
    "mixtral/every expert, window, ReLU": dict(
        num_local_experts=3, sliding_window=9, hidden_act="relu", **heads(4, 2, 80), **yarn(attention_factor=1.3)),
    "olmoe/clamped, normalised, biases": dict(
        num_experts=12, num_experts_per_tok=8, clip_qkv=0.7, norm_topk_prob=True, attention_bias=True, rms_norm_eps=0.01),
    "granitemoe/untied, biases, one expert a token": dict(
        num_local_experts=40, num_experts_per_tok=1, attention_bias=True, attention_multiplier=0.2, embedding_multiplier=3.0,
        residual_multiplier=0.5, logits_scaling=2.0, hidden_act="gelu_pytorch_tanh", **yarn(mscale=1.0, mscale_all_dim=0.7)),
    "qwen3_next/published heads, 512 experts, top-10": dict(
        hidden_size=16, moe_intermediate_size=8, shared_expert_intermediate_size=8, num_experts=512, num_experts_per_tok=10,
        **heads(16, 2, 256), **delta_net(16, 32, 128, 128, 4), **rope("default", partial_rotary_factor=0.25)),
    "qwen3_next/uneven delta net, not normalised, dense layer": dict(
        moe_intermediate_size=12, shared_expert_intermediate_size=9, num_experts=6, norm_topk_prob=False, mlp_only_layers=[1],
        **heads(3, 3, 40), **delta_net(2, 6, 8, 24, 3), **yarn(partial_rotary_factor=0.5)),
    "gemma4_text/published heads, 128 experts, top-8": gemma(
        512, hidden_size=16, num_experts=128, top_k_experts=8, attention_k_eq_v=True, num_global_key_value_heads=2,
        final_logit_softcapping=30.0, **heads(16, 8, 256)),
    "gemma4_text/own values, untied, biases, no cap, SiLU": gemma(
        40, num_hidden_layers=3, layer_types=["full_attention", "sliding_attention", "full_attention"], num_experts=5,
        top_k_experts=3, tie_word_embeddings=False, attention_bias=True, hidden_activation="silu", **heads(4, 2, 24),
        rope_parameters=dict(sliding_attention=dict(rope_type="default", rope_theta=50.0),
                             full_attention=dict(rope_type="proportional", rope_theta=200.0, partial_rotary_factor=0.5, factor=2.0))),
    "minimax_m2/published heads, 256 experts, top-8": dict(
        hidden_size=16, intermediate_size=8, num_local_experts=256, num_experts_per_tok=8, **heads(48, 8, 128),
        **rope("default", partial_rotary_factor=0.5)),
    "deepseek_v3/published heads, 256 experts in groups, YaRN": dict(
        hidden_size=16, num_hidden_layers=1, first_k_dense_replace=0, n_routed_experts=256, num_experts_per_tok=8,
        **latent(128, 24, 512, 128, 64, 128), **yarn(mscale=1.0, mscale_all_dim=1.0)),
    "deepseek_v3/384 experts, odd widths, biases, halves rotate": dict(
        hidden_size=24, first_k_dense_replace=1, n_routed_experts=384, num_experts_per_tok=8, n_group=1, topk_group=1,
        rope_interleave=False, attention_bias=True, **latent(3, 20, 136, 24, 8, 10), **yarn(mscale=1.0, mscale_all_dim=0.5)),
    "deepseek_v2/published heads of V2-Lite, YaRN": dict(
        hidden_size=16, first_k_dense_replace=1, n_routed_experts=64, num_experts_per_tok=6,
        **latent(16, None, 512, 128, 64, 128), **yarn(mscale=0.707, mscale_all_dim=0.707)),
    "deepseek_v2/160 experts in groups": dict(
        n_routed_experts=160, num_experts_per_tok=6, n_group=8, topk_group=3, topk_method="group_limited_greedy",
        routed_scaling_factor=16.0, **latent(2, 16, 32, 16, 16, 16)),
    "deepseek_v4/published heads, 256 experts, top-6": dict(
        hidden_size=16, num_hidden_layers=3, moe_intermediate_size=8, intermediate_size=8, n_routed_experts=256, num_experts_per_tok=6,
        q_lora_rank=16, o_lora_rank=8, sliding_window=5, index_topk=2, compress_ratios=[0, 4, 128], compress_rate_hca=7,
        num_hash_layers=1, swiglu_limit=1.0, **heads(64, 1, 512), **yarn()),
    "deepseek_v4/three streams, odd widths, groups of 3 and 2, sigmoid": dict(
        hidden_size=50, moe_intermediate_size=7, intermediate_size=7, n_routed_experts=5, q_lora_rank=20, o_groups=3, o_lora_rank=9,
        sliding_window=2, index_n_heads=12, index_head_dim=24, index_topk=3, qk_rope_head_dim=10, hc_mult=3, hc_sinkhorn_iters=2,
        hc_eps=0.01, compress_ratios=[128, 4], compress_rate_csa=3, compress_rate_hca=2, mlp_layer_types=["moe", "hash_moe"],
        scoring_func="sigmoid", tie_word_embeddings=True, **heads(3, 1, 40)),
    "glm4_moe_lite/published heads, 64 experts, top-4": dict(
        hidden_size=16, n_routed_experts=64, num_experts_per_tok=4, **latent(20, 24, 512, 192, 64, 256)),
    "qwen4_exp_text/published heads, 512 experts, top-10": qwen4(
        4, 128, 12, 4, hidden_size=16, num_experts=512, num_experts_per_tok=10, ple_layer_ids=[1], output_gate_type="sigmoid",
        **heads(24, 2, 256), **delta_net(16, 48, 128, 128, 4), **rope("default", partial_rotary_factor=0.25)),
    "qwen4_exp_text/three streams, two tables of 4-grams, groups of 3": qwen4(
        12, 24, 6, 3, hidden_size=50, num_hidden_layers=3, num_experts=5, hc_count=3, hc_lowrank=7, ple_layer_ids=[1, 3], ngram_size=4,
        heads_per_ngram=2, ple_embed_dim=30, ple_conv_kernel_size=3, norm_topk_prob=False, **heads(3, 3, 40),
        **delta_net(2, 6, 8, 24, 2) | dict(layer_types=["linear_attention", "full_attention", "linear_attention"]),
        **yarn(partial_rotary_factor=0.5)),
    "qwen4_exp_text/no table, groups of 1": qwen4(
        16, 16, 5, 1, num_experts=5, hc_count=2, hc_lowrank=4, **heads(2, 1, 16), **delta_net(1, 1, 8, 8, 2)),
    "glm_moe_dsa/published heads, 256 experts, top-8": dict(
        hidden_size=16, first_k_dense_replace=1, n_routed_experts=256, num_experts_per_tok=8, index_topk=12,
        indexer_types=["full", "shared"], **latent(64, 24, 512, 192, 64, 256)),
    "glm_moe_dsa/odd widths, biases, an index in two layers of three, YaRN": dict(
        hidden_size=50, num_hidden_layers=3, first_k_dense_replace=0, n_routed_experts=5, index_n_heads=20, index_head_dim=24,
        index_topk=7, index_topk_pattern="FSF", attention_bias=True, **latent(3, 20, 136, 24, 8, 10), **yarn(mscale=1.0, mscale_all_dim=0.5)),
    "glm5_next_text/published heads, 288 experts, top-8": dict(
        hidden_size=16, n_routed_experts=288, num_experts_per_tok=8, index_topk=8, index_kpool=4, swiglu_limit=1.0,
        layer_types=["linear_attention", "full_attention"], mlp_layer_types=["dense", "sparse"], **latent(64, 24, 512, 256, 0, 256)),
    "glm5_next_text/three streams, groups of 3, shared index, unbounded decay": dict(
        hidden_size=50, num_hidden_layers=3, n_routed_experts=5, hc_mult=3, index_n_heads=20, index_head_dim=24, index_topk=6, index_kpool=3,
        layer_types=["full_attention", "full_attention", "linear_attention"], mlp_layer_types=["sparse"] * 3, index_topk_pattern="FSF",
        linear_attn_config=dict(num_heads=3, head_dim=40, short_conv_kernel_size=2, gate_lower_bound=None, safe_gate=False),
        rms_norm_eps=0.01, **latent(3, 20, 136, 24, 0, 10)),
}


def weights(name, shape):
    """The twin of syntheticTensor in options_test.go."""
    x = (np.arange(np.prod(shape), dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()))) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    values = (x.view(np.int64) >> 48) / 32768
    values = values * 2 / np.sqrt(shape[-1]) if len(shape) > 1 else values / 2 + name.endswith("norm.weight")
    return torch.from_numpy((values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32).reshape(shape))


class Glm5Next(torch.nn.Module):
    """transformers has this model's head only together with a vision tower."""

    def __init__(self, config):
        super().__init__()
        self.model = transformers.Glm5NextTextModel._from_config(config, attn_implementation="eager", experts_implementation="eager")
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, ids, **options):
        return types.SimpleNamespace(logits=self.lm_head(self.model(ids, **options).last_hidden_state))

    def state_dict(self):
        """Views of the weights, as they are saved."""
        tensors = {key.replace("forget_gate.", ""): t for key, t in super().state_dict().items()}
        for key in [key for key in tensors if ".conv1d." in key]:
            tensors |= {key.replace("conv1d", part + "_conv1d"): t for part, t in zip("qkv", tensors.pop(key).chunk(3))}
        return tensors


def synthetic(name, settings):
    config = transformers.AutoConfig.for_model(name.split("/")[0], **BASE | settings)
    if config.model_type == "glm5_next_text":
        model = Glm5Next(config).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    tensors = model.state_dict()
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    for table in (t for key, t in tensors.items() if key.endswith("tid2eid")):
        table.copy_((torch.arange(len(table))[:, None] * 19 + torch.arange(table.shape[1]) * 3) % config.n_routed_experts)
    integers = {key: t.flatten().tolist() for key, t in tensors.items() if not t.is_floating_point()}
    for key, tensor in tensors.items():
        if key not in integers:
            tensor.copy_(weights(key, tensor.shape))
    ids = [(i * i + i // 3) % config.vocab_size for i in range(20)]
    logits = model(torch.tensor([ids]), use_cache=False).logits.flatten().tolist()
    return dict(name=name, config=config.to_diff_dict(), shapes={key: list(t.shape) for key, t in tensors.items()},
                integers=integers, ids=ids, logits=[float(f"{x:.6g}") for x in logits])


def granite():
    """A greedy reply, and at every position the logits of every 256th token."""
    name, revision = "ibm-granite/granite-3.1-1b-a400m-instruct", "0da7a48b0276d500ce5922fd2b33944091fc6c09"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
    system, user = "Answer in one sentence.", "What is the capital of France, and which river runs through it?"
    messages = [dict(role="system", content=system), dict(role="user", content=user)]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=40)
    logits = model(ids[:, :-1]).logits[0, :, ::256].contiguous()
    tensors = dict(prompt=np.array(prompt), reply=ids[0, len(prompt):].numpy(), logits=logits.numpy())
    save_file(tensors, "granite.safetensors", dict(revision=revision, system=system, user=user))


with torch.no_grad():
    with open("options.jsonl", "w") as out:
        for case in CASES.items():
            print(json.dumps(synthetic(*case), separators=(",", ":")), file=out)
    granite()
