"""TRL's GRPO makes its rollouts on the engine, with the weights as the last step left them."""

import datasets
import peft
import pyarrow
import pytest
import torch
import transformers
import trl

import opweld
from opweld.hf import batching
from tests.cli import chat_model

STEPS = 3


def logprobs_of(model, output):
    tokens = torch.tensor([output.prompt_ids + output.generated_tokens], device=model.device)
    logits = model(tokens[:, :-1]).logits[0, len(output.prompt_ids) - 1 :]
    return logits.log_softmax(-1).gather(-1, tokens[0, len(output.prompt_ids) :, None])[:, 0].tolist()


@pytest.mark.newest
@pytest.mark.parametrize("adapters", [None, peft.LoraConfig(r=4, target_modules="all-linear")], ids=["full", "lora"])
def test_rollouts_follow_the_training(adapters, device, tmp_path, monkeypatch):
    folder = chat_model.save(tmp_path / "model")
    untrained, model = (transformers.AutoModelForCausalLM.from_pretrained(folder).to(device) for _ in range(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<unk>")
    drifts, run = [], batching.generate_batch

    def checked(*given, **keywords):
        outputs = run(*given, **keywords)
        model.eval()
        for output in outputs.values():
            assert output.logprobs == pytest.approx(logprobs_of(model, output), abs=1e-3)
        drifts.append((torch.tensor(output.logprobs) - torch.tensor(logprobs_of(untrained, output))).abs().max())
        return outputs

    monkeypatch.setattr(batching, "generate_batch", checked)
    settings = trl.GRPOConfig(
        tmp_path / "run",
        use_transformers_continuous_batching=True,
        transformers_continuous_batching_config={"return_logprobs": True},
        max_steps=STEPS,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=6,
        bf16=False,
        use_cpu=device == "cpu",
        save_strategy="no",
    )
    prompts = pyarrow.table({"prompt": ["a prompt that fills a page " * 4] * STEPS})
    trainer = trl.GRPOTrainer(
        opweld.accelerate(model),
        lambda completions, **_: [float(sum(map(ord, text))) for text in completions],
        settings,
        datasets.Dataset(prompts, fingerprint="prompts"),  # datasets cannot hash the tables of pyarrow 27.
        processing_class=tokenizer,
        peft_config=adapters,
    )
    with torch.compiler.set_stance("force_eager"):
        trainer.train()
    assert len(drifts) == STEPS and drifts[0] < 1e-3 and min(drifts[1:]) > 1e-2
