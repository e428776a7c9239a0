"""A tiny random model that writes letters, with a tokenizer and a chat template."""

import functools
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.models import tiny_model

POSITIONS = 4096
SPECIAL = ["<unk>", "<s>", "</s>"]
LETTERS = [*"▁:", *string.ascii_lowercase]
VOCABULARY = SPECIAL + LETTERS + [f"▁{letter}" for letter in string.ascii_lowercase] + ["ab", "the", "ing"]
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'jester' %}{{ raise_exception('no \"jesters\"') }}{% endif %}"
    "{{ message.role }}: {{ message.content }} {% endfor %}{{ opening or '' }}assistant:"
)


def save(folder):
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(VOCABULARY)}, [], unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    special = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    transformers.TokenizersBackend(tokenizer_object=backend, chat_template=TEMPLATE, **special).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(VOCABULARY), "max_position_embeddings": POSITIONS, "num_hidden_layers": 1}
    model = tiny_model("llama", **sizes, head_dim=64, initializer_range=0.2)
    model.lm_head.weight.data[: len(SPECIAL)] = 0  # Some letter always wins.
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    model.save_pretrained(folder)
    return str(folder)


@functools.cache
def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def plain_answer(folder, prompt, tokens, **settings):
    """By transformers alone, to text or to a chat's messages."""
    model, tokenizer = load(folder)
    is_text = isinstance(prompt, str)
    inputs = (tokenizer if is_text else tokenizer.apply_chat_template)(prompt, return_tensors="pt")
    sequence = model.generate(inputs["input_ids"], max_new_tokens=tokens, **settings)[0]
    if is_text:
        return tokenizer.decode(sequence).removeprefix(prompt)
    return tokenizer.decode(sequence[inputs["input_ids"].shape[1] :])
