"""Writes this folder's fixtures: a small tokenizer, and the ids that transformers
gives for each conversation under each template. Run it here."""
import glob
import json
import os

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

# A system message, which may be empty, then user and assistant in turn.
CONVERSATIONS = [
    ["", "Hello"],
    ["Be brief.", "  is 1 < 2 | 3 > [4]?\n\n", "Yes.", "cafe\u0301    au   lait 🦙"],
    ["", "<quiet> tell me /skip more", " Well...", "<result>42</result>", "Fine", ""],
]
EXAMPLE = ("{% for m in messages %}<|open|>{{ m.role }}: {{ m.content }}<|close|>{% endfor %}"
           "{% if add_generation_prompt %}<|open|>assistant:{% endif %}")

t = Tokenizer(models.BPE())
t.normalizer, t.pre_tokenizer, t.decoder = normalizers.NFC(), pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
words = [text for c in CONVERSATIONS for text in c] + ["system\nuser\nassistant\n final [ASK] [/ASK]"]
t.train_from_iterator(words, trainers.BpeTrainer(vocab_size=320, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False))
t.add_special_tokens(["<s>", "</s>", "<|open|>", "<|close|>", "<|channel|>", "<|message|>", "<|end|>", "[MARK]"])
t.add_tokens([AddedToken("<think>", normalized=False), AddedToken("</think>", normalized=True), AddedToken("   ", normalized=True)])
t.save("model/tokenizer.json", pretty=False)
names = {"bos_token": "<s>", "eos_token": "</s>"}
with open("model/tokenizer_config.json", "w") as f:
    json.dump({**names, "chat_template": EXAMPLE}, f)

tokenizer = PreTrainedTokenizerFast(tokenizer_object=t, **names)
cases = []
for path in sorted(glob.glob("templates/*.jinja")):
    for system, *turns in CONVERSATIONS:
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(turns)]
        ids = tokenizer.apply_chat_template(messages, chat_template=open(path).read(), add_generation_prompt=True, return_dict=False)
        cases.append(json.dumps({"template": os.path.basename(path), "system": system, "turns": turns, "ids": ids}))
with open("cases.json", "w") as f:
    f.write("[\n%s\n]\n" % ",\n".join(cases))
