"""Fine-tunes SmolLM2 on a text file, with TRL, LoRA and one line of opweld: `python fine_tune_with_trl.py FILE`."""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from pyarrow import table
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import opweld

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="each paragraph is one example")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--output", default="fine-tuned", help="the folder for the adapters")
arguments = parser.parse_args()

paragraphs = [each for each in arguments.text.read_text("utf-8").split("\n\n") if each.strip()]
model = AutoModelForCausalLM.from_pretrained(arguments.model)
opweld.accelerate(model)

trainer = SFTTrainer(
    model,
    SFTConfig(arguments.output, max_steps=arguments.steps, learning_rate=5e-4, use_cpu=not torch.cuda.is_available()),
    train_dataset=Dataset(table({"text": paragraphs}), fingerprint="paragraphs"),
    peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
