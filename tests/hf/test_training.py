"""`accelerate` in training: under Trainer and TRL, and in a loop of one's own."""

import copy
import pickle

import datasets
import peft
import pyarrow
import pytest
import torch
import transformers
import trl

import opweld
from opweld.hf.training import trl_head
from tests.cli import chat_model
from tests.graph_passes.harness import ALWAYS, assert_close
from tests.hf.support import notices
from tests.marks import slow_among
from tests.models import VOCABULARY, padded_batch, tiny_model

pytestmark = [pytest.mark.newest, pytest.mark.once]

STEPS = 4


def lora():
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")


def adapted(model, **settings):
    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **settings)
    )


def step(model, batch, **settings):
    model.zero_grad()
    output = model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100), **settings)
    output.loss.backward()
    return [output.loss, *(each.grad for each in model.parameters() if each.grad is not None)], output


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gpt2",
        "qwen3_moe",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("gemma2", "gemma4_text", "gpt_oss", "qwen3_5_text", "deepseek_v3", "gpt_neox", "cohere")
        ),
    ],
)
def test_a_step_equals_eagers(family, checkpoints, recorder, device, caplog):
    plain = tiny_model(family, device=device)
    for module in plain.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    ours, batch = opweld.accelerate(copy.deepcopy(plain)), padded_batch(device=device)
    settings = {"use_cache": False} | ({"output_router_logits": True} if "moe" in family else {})
    for model in (ours, plain):
        model.train()
        if checkpoints:
            model.gradient_checkpointing_enable()
    (found, output), (expected, eagers) = (step(model, batch, **settings) for model in (ours, plain))
    assert_close([*found, output.logits], [*expected, eagers.logits])
    assert not notices(caplog) and recorder.fused["norm"]
    assert not [name for layer in ours.get_decoder().modules() for name in vars(layer) if name == "forward"][1:]


@pytest.mark.parametrize("order", ["before PEFT", "after PEFT"])
def test_one_graph_serves_every_layer_and_length(order, recorder, device):
    plain = tiny_model("llama", device=device, num_hidden_layers=3)
    ours = (
        adapted(opweld.accelerate(copy.deepcopy(plain)))
        if order == "before PEFT"
        else opweld.accelerate(adapted(copy.deepcopy(plain)))
    )
    plain = adapted(plain)
    for model in (ours, plain):
        model.train().gradient_checkpointing_enable()
    for rows, length in ((2, 19), (3, 33), (5, 17), (2, 50)):
        batch = padded_batch(rows, length, device)
        assert_close(step(ours, batch)[0], step(plain, batch)[0])
    sites = 4 if device == "cuda" else 3  # On a GPU, float32 products are left to cuBLAS.
    assert len(recorder.graphs) == 2 and recorder.fused["lora"] == sites and recorder.fused["cross_entropy"] == 1


def test_packed_sequences_do_not_see_each_other(recorder, device):
    plain = tiny_model("llama", device=device).train()
    ours = opweld.accelerate(copy.deepcopy(plain))
    for lengths in ((5, 14), (9, 3, 20), (30, 4)):
        positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
        tokens = torch.randint_like(positions, VOCABULARY)
        losses = [model(tokens, position_ids=positions, labels=tokens, use_cache=False).loss for model in (ours, plain)]
        assert_close(losses[:1], losses[1:])
    assert len(recorder.graphs) == 2


def test_a_call_with_its_default_cache_still_fills_it(recorder, device, caplog):
    plain = tiny_model("gemma2", device=device).train()
    ours, batch = opweld.accelerate(copy.deepcopy(plain)), padded_batch(device=device)
    (found, output), (expected, eagers) = (step(model, batch) for model in (ours, plain))
    held = (
        [tensor for layer in each.past_key_values.layers for tensor in (layer.keys, layer.values)]
        for each in (output, eagers)
    )
    assert_close(found + next(held), expected + next(held))
    assert recorder.fused["attention"] and not notices(caplog)


def test_calls_outside_training_are_left_alone_until_it_has_begun(recorder, device):
    model, batch = opweld.accelerate(tiny_model("llama", device=device)), padded_batch(device=device)
    expected = model(**batch).logits
    with torch.no_grad():
        model(**batch, labels=batch["input_ids"])
    assert not recorder.graphs
    step(model.train(), batch)
    trained = len(recorder.graphs)
    with torch.no_grad():
        assert_close([model.eval()(**batch).logits], [expected])
    assert len(recorder.graphs) > trained


class Untraceable(torch.nn.SiLU):
    def forward(self, x):
        return super().forward(x) if x.sum() > -1e9 else x


@pytest.mark.parametrize("obstacle", ["a branch on values", "a hook", "offloading"])
def test_a_layer_that_cannot_be_compiled_runs_as_it_is_and_says_why(obstacle, recorder, device, caplog):
    plain = tiny_model("llama", device=device).train()
    ours, batch = opweld.accelerate(copy.deepcopy(plain)), padded_batch(device=device)
    for model in (ours, plain):
        kwargs = {"use_reentrant": False} | ({"preserve_rng_state": False} if obstacle == "offloading" else {})
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=kwargs)
        if obstacle == "a hook":
            model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
        elif obstacle == "a branch on values":
            model.model.layers[0].mlp.act_fn = Untraceable()
    for _ in range(2):
        assert_close(step(ours, batch)[0], step(plain, batch)[0])
    (notice,) = notices(caplog)
    assert "a layer is not compiled, since" in notice and all(
        layer.gradient_checkpointing for layer in ours.model.layers
    )


def test_a_checkpointed_step_with_compiling_turned_off(device):
    plain = tiny_model("llama", device=device).train()
    ours, batch = opweld.accelerate(copy.deepcopy(plain)), padded_batch(device=device)
    ours.gradient_checkpointing_enable()
    with torch.compiler.set_stance("force_eager"):
        assert_close(step(ours, batch)[0], step(plain, batch)[0])


def test_gradients_accumulate_in_place_layer_by_layer(recorder, device):
    model, batch = opweld.accelerate(tiny_model("llama", device=device)).train(), padded_batch(device=device)
    first, last = (layer.mlp.down_proj.weight for layer in model.model.layers)
    step(model, batch)
    kept, once, seen = last.grad, last.grad.clone(), []
    first.register_hook(lambda _: seen.append(last.grad.clone()))
    model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
    assert last.grad is kept and recorder.fused["mlp"]
    assert_close(seen, [2 * once])


def test_a_failure_halfway_leaves_the_model_as_it_was(recorder, device):
    model, batch = opweld.accelerate(tiny_model("llama", device=device)).train(), padded_batch(device=device)
    model.gradient_checkpointing_enable()
    with pytest.raises(RuntimeError):
        model(inputs_embeds=torch.zeros(2, 5, 7, device=device), labels=batch["input_ids"][:, :5])
    assert all("forward" not in vars(layer) and layer.gradient_checkpointing for layer in model.model.layers)
    step(model, batch)
    assert recorder.fused["attention"]


def test_a_pickled_copy_trains_its_own_weights(recorder, device):
    model, batch = opweld.accelerate(tiny_model("llama", device=device)).train(), padded_batch(device=device)
    expected, twin = step(model, batch)[0], pickle.loads(pickle.dumps(model))
    assert_close(step(twin, batch)[0], expected)
    assert "forward" not in vars(opweld.restore(twin).model)


def test_rollouts_between_checkpointed_steps_compile_once(recorder, device):
    recorder.functionalize = False
    model, batch = opweld.accelerate(tiny_model("llama", device=device)), padded_batch(device=device)
    for _ in range(3):
        model.gradient_checkpointing_enable()  # Each time, it adds a hook.
        model.gradient_checkpointing_disable()
        model.generate(**batch, max_new_tokens=3, min_new_tokens=3)
    assert len(recorder.graphs) == 2
    assert model.requires_grad_(False).get_input_embeddings()(batch["input_ids"]).requires_grad


def test_dora_and_merging_over_a_quantised_base(device):
    quantized = opweld.quantize(tiny_model("llama", device=device), "int4-group32")
    dense, batch = opweld.dequantize(copy.deepcopy(quantized)), padded_batch(device=device)
    ours, plain = (adapted(model, use_dora=True) for model in (quantized, dense))
    (found, output), (expected, _) = (step(model, batch) for model in (ours, plain))
    assert_close(found, expected)
    assert_close([opweld.dequantize(ours).merge_and_unload()(**batch).logits], [output.logits])


def table(**columns):
    return datasets.Dataset(pyarrow.table(columns), fingerprint="rows")  # datasets cannot hash those of pyarrow 27.


def texts(count, salt):
    return [" ".join(f"word{(salt * row + n) % 7}" for n in range(2 + (salt * row) % 5)) for row in range(count)]


def make_trainer(kind, model, tokenizer, folder, device, **settings):
    settings |= {"max_steps": STEPS, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "logging_steps": 1}
    settings |= {"use_cpu": device == "cpu", "bf16": False, "save_steps": STEPS // 2, "disable_tqdm": True}
    if kind == "Trainer":
        rows = [dict(tokenizer(text)) for text in texts(32, 3)]
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        arguments = transformers.TrainingArguments(folder, gradient_accumulation_steps=2, **settings)
        return transformers.Trainer(model, arguments, collator, rows)
    shared = {"processing_class": tokenizer, "peft_config": lora()}
    if kind == "SFT":
        return trl.SFTTrainer(
            model, trl.SFTConfig(folder, **settings), train_dataset=table(text=texts(16, 3)), **shared
        )
    if kind == "DPO":
        pairs = table(prompt=texts(16, 1), chosen=texts(16, 2), rejected=texts(16, 3))
        return trl.DPOTrainer(model, args=trl.DPOConfig(folder, **settings), train_dataset=pairs, **shared)
    arguments = trl.GRPOConfig(
        folder, num_generations=4, max_completion_length=6, beta=0.1, temperature=0.8, **settings
    )
    rewards = lambda completions, **_: [float(sum(map(ord, text))) for text in completions]  # noqa: E731
    return trl.GRPOTrainer(model, rewards, arguments, table(prompt=texts(8, 3)), **shared)


LOGGED = ("loss", "grad_norm", "entropy", "mean_token_accuracy", "logits/chosen", "rewards/margins", "kl", "reward")


@pytest.mark.parametrize("kind", slow_among(["Trainer", "SFT", "DPO", "GRPO"], {"Trainer", "DPO"}))
def test_a_trainer_logs_what_it_does_uncompiled_and_resumes(kind, recorder, device, tmp_path, monkeypatch, caplog):
    folder, served, statistics = chat_model.save(tmp_path / "model"), [], trl_head.row_statistics
    monkeypatch.setattr(trl_head, "row_statistics", lambda *given: served.append(1) or statistics(*given))

    def train(name, prepare, resume=None):
        transformers.set_seed(0)
        model = prepare(transformers.AutoModelForCausalLM.from_pretrained(folder).to(device))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<unk>")
        trainer = make_trainer(kind, model, tokenizer, tmp_path / name, device)
        trainer.train(resume_from_checkpoint=resume)
        return [entry[key] for entry in trainer.state.log_history[:STEPS] for key in LOGGED if key in entry]

    expected = train("plain", lambda model: model)
    assert not served
    assert train("ours", opweld.accelerate) == pytest.approx(expected, rel=2e-3, abs=2e-4)
    assert recorder.fused["attention"] and not notices(caplog)
    assert recorder.fused["cross_entropy"] if kind == "Trainer" else served and recorder.fused["lora"]
    assert bool(recorder.fused["cache"]) == (kind == "GRPO")
    resumed = train("resumed", opweld.accelerate, str(tmp_path / "ours" / f"checkpoint-{STEPS // 2}"))
    assert resumed == pytest.approx(expected, rel=2e-3, abs=2e-4)


def test_through_inductor_under_autocast_with_dropout(device, caplog):
    plain = tiny_model("llama", device=device, dtype=torch.bfloat16)
    ours, plain = opweld.accelerate(adapted(copy.deepcopy(plain), lora_dropout=1e-9), options=ALWAYS), adapted(plain)
    wide = copy.deepcopy(plain).float()
    for model in (ours, plain, wide):
        model.train().gradient_checkpointing_enable()
    for length in (19, 40):
        batch = padded_batch(3, length, device)
        with torch.autocast(device, torch.bfloat16):
            found, eagers = (step(model, batch)[0] for model in (ours, plain))
        exact = step(wide, batch)[0]
        errors = [[(a - b).norm() / b.norm() for a, b in zip(each, exact, strict=True)] for each in (found, eagers)]
        assert max(errors[0]) < 1.5 * max(errors[1]) and sum(errors[0]) < 1.25 * sum(errors[1])
    assert not notices(caplog)
