"""Writes this folder's fixtures: two small vocabularies, and the ids that
Python's tokenizers gives for each scheme. Run it here, with tokenizers installed.

The vocabularies are trained without splitting, so their merges cross every
boundary and a word cut in the wrong place changes the ids.
"""
import json
import random
import re
import string

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

TEXTS = [
    "", " ", "Hello, world!", " Hello  world \n\n  again\t\tend  ", "one\r\ntwo\r\n\r\n \rthree",
    "I'm sure they'RE here; we'Ve it'S don't 'll o'clock it'ſ",
    "1 22 333 4444 55555  7 3.14 x1y22 ½ ٣٣٣٣ Ⅻ", "camelCaseHTTPServer XMLid ǅa ʰA aB",
    "a/b //\n/ path.\n/next ...\r\n", "cafe\u0301 café \u212b A\u030a \u1112\u1161\u11ab",
    "हिन्दी भाषा ที่นี่ \u0301\u0301!", "z" + "\u0301\u0316" * 5 + " z" + "\u0316" * 40 + "\u034f\u0301",
    "日本語のテキスト。你好，世界", "🦙 and 👩‍👩‍👧 ✅", "a\u00a0b\u2003\u2003c\u0085d\u001ce\u200bf\u3000\ufeff",
    "<s>start</s> after<s> spaced", "<think>\nhm</think><|end|><|end|>x<|end", "▁ mark▁▁ <0x41>",
    "left  <l>  mid  <r>  right", "sword word words (word)", "wide     gap   x", "e\u0301te\u0301 été",
]
ATOMS = ["a", "B", "'s", "'T", " ", "  ", "\n", "\r", "\t", "1", "23", ".", "/", "é", "\u0301", "語", "ʰ", "<s>", "word"]
rng = random.Random(1)
TEXTS += ["".join(rng.choices(ATOMS, k=14)) for _ in range(20)]

ADDED = [
    ("<s>", dict(special=True)), ("</s>", dict(special=True)), ("<|end|>", dict(special=True)),
    ("<think>", {}), ("</think>", {}), ("   ", dict(normalized=True)), ("     ", dict(normalized=True)),
]
FLAGGED = [("<l>", dict(lstrip=True)), ("<r>", dict(rstrip=True)), ("word", dict(single_word=True)),
           ("e\u0301te\u0301", dict(normalized=True))]

C, O = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
U, L, W = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN2 = C + "|" + O + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + W
QWEN35 = C + "|" + O + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + W
CL100K = C + "|" + O + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + W
O200K = f"{O}{U}*{L}+{C}?|{O}{U}+{L}*{C}?|" + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + W
HAN = r"&&[^\p{Han}]]"
KU, KL = U[:-1] + HAN, L[:-1] + HAN
KIMI = r"[\p{Han}]+|" + f"{O}{KU}*{KL}+{C}?|{O}{KU}+{KL}*{C}?|" + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + W
DEEPSEEK3 = [r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+",
             f"[{re.escape(string.punctuation)}][A-Za-z]+|" + r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + W]
NFC = {"type": "NFC"}


def byte_level(regex=True, space=False):
    return {"type": "ByteLevel", "add_prefix_space": space, "trim_offsets": True, "use_regex": regex}


def sequence(*stages):
    return {"type": "Sequence", "pretokenizers": list(stages)}


def split(pattern, behavior="Isolated", invert=False):
    return sequence({"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}, byte_level(False))


def splits(patterns):
    return sequence(*[split(p)["pretokenizers"][0] for p in patterns], byte_level(False))


def after_spaces():
    return {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


def metaspace(scheme, cut=False):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": cut}


LEGACY = {"type": "Sequence", "normalizers": [
    {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]}

# name, tokenizer.ggml.pre, vocabulary, normalizer, pre-tokenizer
SCHEMES = [
    ("qwen2", "qwen2", "bytes", NFC, split(QWEN2)),
    ("qwen3.5", "qwen35", "bytes", NFC, split(QWEN35)),
    ("gpt-oss", "gpt-4o", "whole", None, split(O200K)),
    ("glm", "glm4", "whole", None, split(CL100K)),
    ("olmoe", "olmo", "bytes", NFC, byte_level()),
    ("granite", "refact", "bytes", None, sequence({"type": "Digits", "individual_digits": True}, byte_level())),
    ("granite4", "dbrx", "bytes", None, split(CL100K, "Removed", True)),
    ("options", "", "flagged", {"type": "NFKC"}, sequence({"type": "Digits", "individual_digits": False}, byte_level(space=True))),
    ("mixtral", "", "pieces", None, metaspace("first")),
    ("mixtral-legacy", "", "pieces", LEGACY, None),
    ("metaspace-split", "", "pieces", None, metaspace("always", True)),
    ("minimax", "minimax-m2", "bytes", NFC, split(O200K, "Removed", True)),
    ("deepseek3", "deepseek-v3", "bytes", None, splits(DEEPSEEK3)),
    ("kimi", "kimi-k2", "whole", None, split(KIMI)),
    ("gemma", "", "pieces", LEGACY["normalizers"][1], after_spaces()),
    ("after-spaces", "", "bytes", None, sequence(after_spaces(), byte_level(False))),
]


def train(pre_tokenizer, **options):
    t = Tokenizer(models.BPE())
    t.pre_tokenizer = pre_tokenizer
    plain = [s.replace("<", "").replace("word", "ward") for s in TEXTS]
    t.train_from_iterator(plain, trainers.BpeTrainer(max_token_length=5, show_progress=False, **options))
    return json.loads(t.to_str())["model"]


def added_tokens(first, tokens):
    off = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return [{"id": first + i, "content": text, **off, **flags} for i, (text, flags) in enumerate(tokens)]


def vocabulary(model, tokens):
    return {"model": model, "added_tokens": added_tokens(len(model["vocab"]), tokens)}


by_bytes = train(pre_tokenizers.ByteLevel(False, use_regex=False), vocab_size=620, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
by_bytes["vocab"]["Hello"] = len(by_bytes["vocab"])  # no merge leads here
by_bytes["vocab"] = {token: i for i, token in enumerate(by_bytes["vocab"])}
pieces = train(pre_tokenizers.Metaspace(split=False), vocab_size=460, limit_alphabet=50, special_tokens=[f"<0x{b:02X}>" for b in range(256)])
pieces.update(byte_fallback=True, merges=[" ".join(m) for m in pieces["merges"]])
VOCABULARIES = {
    "bytes": vocabulary(by_bytes, ADDED),
    "whole": vocabulary({**by_bytes, "ignore_merges": True}, ADDED),
    "flagged": vocabulary(by_bytes, ADDED + FLAGGED),
    "pieces": vocabulary(pieces, ADDED[:5]),
}


def tokenizer_json(vocab, normalizer, pre_tokenizer):
    return {**VOCABULARIES[vocab], "normalizer": normalizer, "pre_tokenizer": pre_tokenizer}


def dump(value):
    return json.dumps(value, separators=(",", ":"))


if __name__ == "__main__":
    lines = []
    for name, pre, vocab, normalizer, pre_tokenizer in SCHEMES:
        t = Tokenizer.from_str(dump(tokenizer_json(vocab, normalizer, pre_tokenizer)))
        lines.append(dump({"name": name, "pre": pre, "vocabulary": vocab, "normalizer": normalizer,
                           "pre_tokenizer": pre_tokenizer, "ids": [t.encode(s).ids for s in TEXTS]}))
    with open("schemes.json", "w") as f:
        f.write('{"texts":%s,\n"vocabularies":%s,\n"schemes":[\n%s\n]}\n' % (dump(TEXTS), dump(VOCABULARIES), ",\n".join(lines)))
