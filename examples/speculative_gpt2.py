"""GPT-2 checks the drafts of DistilGPT-2. Downloads both, about 900 MB."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import opweld

PROMPTS = (
    "The history of the printing press begins",
    "Scientists announced on Tuesday that",
    "Once upon a time, in a village by the sea,",
    "To bake a loaf of bread, first",
    "The most important rule of programming is",
)
RULES = {"greedy": {"do_sample": False}, "sampling": {"do_sample": True, "temperature": 0.8, "top_k": 50}}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--draft", default="distilbert/distilgpt2")
parser.add_argument("--drafts", type=int, default=3)
parser.add_argument("--max-new-tokens", type=int, default=64)
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
# In float32, so that rounding does not decide between near ties in another way than plain decoding.
model, drafter = (
    AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device)
    for name in (arguments.model, arguments.draft)
)
speculator = opweld.speculate(model, drafter, drafts=arguments.drafts)

torch.manual_seed(0)
for rule, settings in RULES.items():
    drafted = accepted = 0
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False).to(device)
        call = {**inputs, **settings, "max_new_tokens": arguments.max_new_tokens}
        result = speculator.generate(**call)
        drafted, accepted = drafted + result.drafted, accepted + result.accepted
        print(repr(tokenizer.decode(result.sequences[0])))
        if rule == "greedy":
            torch.testing.assert_close(result.sequences, model.generate(**call))
    print(f"{rule}: {accepted} of {drafted} drafts accepted ({accepted / max(drafted, 1):.0%})\n")
