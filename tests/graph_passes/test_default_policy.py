"""What the default policy fuses in the benchmarks' models, at their real widths and lengths.

The published timings were taken with these sites fused. Time a model again before changing its line.
"""

import copy
import re

import pytest
import torch
import transformers

import opweld
from opweld.benchmarks.harness.networks import DTYPE, load
from opweld.benchmarks.harness.tasks import TASKS
from opweld.benchmarks.harness.workloads import DEFAULT_WORKLOADS, select
from opweld.cli import main
from opweld.graph_passes import policy
from opweld.hf.configurations import CONFIGURATIONS
from opweld.hf.models import random_model

# One layer of each type.
LAYERS = {
    "kimi-linear-4L-16E": ["linear_attention", "full_attention"],
    "gpt-oss-20b-4L": ["sliding_attention", "full_attention"],
    "qwen3.5-9b-4L": ["linear_attention", "full_attention"],
    "granite4-h-4L": ["linear_attention", "full_attention"],
    "deepseek-v4-4L-16E": ["heavily_compressed_attention", "compressed_sparse_attention"],
}
# Newer releases rotate the query and the key next to each other, where they can share a call. The query's norm
# joins its rotation only where that has a call of its own.
V4_NORMS, V4_ROPES = ("5/9", 7) if transformers.__version__.startswith("5.17.") else ("7/11", 5)
# On sm_90: each kind's fused sites, of those that matched.
SITES = {
    "llama-1b": {
        "prefill": "attention 0/1, linear 5/5, norm 3/3, rope 1/1, unused_rows 1/1",
        "decode": "attention 1/1, cache 1/1, linear 5/5",
        "train": "attention 0/1, cross_entropy 1/1, embedding 1/1, linear 1/1, mlp 1/1, norm 0/3, rope 1/1",
        "loss": "attention 0/1, cross_entropy 1/1, embedding 1/1, linear 1/1, mlp 1/1, norm 0/3, rope 1/1",
    },
    "llama-8b-8L": {
        "prefill": "attention 1/1, linear 5/5, norm 3/3, rope 1/1, unused_rows 1/1",
        "decode": "attention 1/1, cache 1/1, linear 5/5",
        "train": "attention 0/1, cross_entropy 1/1, embedding 1/1, linear 1/1, mlp 1/1, norm 3/3, rope 1/1",
    },
    "qwen3-0.6b": {"decode": "attention 1/1, cache 1/1, linear 5/5"},
    "deepseek-v3-2L-16E": {"decode": "cache 1/1, latent_attention 1/1, linear 6/6, norm 0/1, rope 0/2"},
    "deepseek-v3.2-2L-16E": {
        "prefill": "attention 1/1, linear 6/6, norm 3/6, rope 2/3, sparse_attention 1/2, unused_rows 1/1"
    },
    "qwen3-30b-a3b-4L": {
        "prefill": "attention 1/1, linear 3/3, moe 1/1, norm 3/3, rope 1/1, router 1/1, unused_rows 1/1",
        "decode": "attention 1/1, cache 1/1, linear 4/4, moe 1/1, router 1/1",
        "train": "attention 0/1, cross_entropy 1/1, embedding 1/1, linear 1/1, moe 1/1, norm 1/5, rope 1/1, router 1/1",
    },
    "gpt-oss-20b-4L": {
        "prefill": "attention 2/2, linear 5/5, moe 2/2, norm 5/5, rope 2/2, router 2/2, unused_rows 1/1",
        "decode": "attention 2/2, cache 1/1, linear 7/7, moe 2/2, rope 0/1, router 2/2",
        "train": "attention 2/2, cross_entropy 1/1, embedding 1/1, linear 2/2, moe 2/2, norm 0/5, rope 2/2, router 2/2",
    },
    "kimi-linear-4L-16E": {
        "prefill": "attention 1/1, conv 1/1, gated_delta 1/1, linear 10/10, moe 1/1, norm 6/7, router 1/1, "
        "unused_rows 1/1",
        "decode": "cache 1/1, conv 1/1, gated_delta 1/1, latent_attention 1/1, linear 12/13, moe 1/1, norm 1/3, "
        "router 1/1",
    },
    "qwen3.5-9b-4L": {
        "prefill": "attention 1/1, conv 1/1, gated_delta 1/1, linear 10/10, norm 6/6, rope 1/1, unused_rows 1/1",
        "decode": "attention 1/1, cache 1/1, conv 1/1, gated_delta 1/1, linear 10/10, norm 1/1",
        "train": "attention 1/1, conv 1/1, cross_entropy 1/1, embedding 1/1, gated_delta 1/1, linear 2/2, mlp 2/2, "
        "norm 7/8, rope 1/1",
    },
    "granite4-h-4L": {
        "prefill": "attention 0/1, conv 1/1, glu 0/1, linear 4/4, norm 5/6, ssm 1/1, unused_rows 1/1",
        "decode": "attention 1/1, cache 1/1, conv 1/1, glu 0/1, linear 9/9, norm 0/1, ssm 1/1",
    },
    "deepseek-v4-4L-16E": {
        "prefill": f"hyper_connection 9/9, linear 8/8, moe 2/2, norm {V4_NORMS}, rope 5/{V4_ROPES}, "
        "router 2/2, sparse_attention 2/2",
    },
}
PINNED = {(name, task): sites for name, tasks in SITES.items() for task, sites in tasks.items()}


def counts(name, task, explain, device="meta"):
    layers = {"num_hidden_layers": 2, "layer_types": LAYERS[name]} if name in LAYERS else {"num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGURATIONS[name] | layers))
    return counts_of(
        TASKS[task](random_model(config, torch.device(device), DTYPE), 1, TASKS[task].default_tokens), explain
    )


def counts_of(task, explain):
    with torch.set_grad_enabled(task.trains):
        report = explain(task.forward, **task.arguments)
    assert report.graphs == 1
    return ", ".join(f"{kind} {report.fused[kind]}/{matched}" for kind, matched in sorted(report.matched.items()))


@pytest.mark.no_device
@pytest.mark.parametrize(("name", "task"), PINNED)
def test_the_sites_that_are_fused_on_hopper(name, task):
    assert counts(name, task, opweld.explain.on("sm_90")) == PINNED[name, task]


# Whole, and at the batch and length of their rows.
ROWS = {
    "llama-1b:prefill:1x256": "attention 16/16, linear 33/65, norm 0/33, rope 0/16, unused_rows 1/1",
    "bert-base": "attention 12/12, linear 48/48, norm 25/25",
    "modernbert-9L": "attention 9/9, linear 27/27, norm 19/19, rope 9/9",
    "vit-l-8L": "attention 8/8, linear 32/32, norm 17/17",
    "flux-6L:denoise": "attention 6/6, linear 37/41, norm 9/13, rope 6/6, unused_rows 0/1",
    "wan-3L": "attention 3/6, linear 22/22, norm 13/16, rope 3/3",
}


@pytest.mark.no_device
@pytest.mark.parametrize("selector", ROWS)
def test_the_sites_of_short_prompts_encoders_and_diffusion(selector):
    (row,) = select(selector)
    kind = TASKS[row.task]
    task = kind(
        load(row.model, torch.device("meta")), row.batch or kind.default_batch, row.tokens or kind.default_tokens
    )
    assert counts_of(task, opweld.explain.on("sm_90")) == ROWS[selector]


@pytest.mark.no_device
def test_a_long_prompt_gathers_the_keys_that_its_indexer_chooses():
    config = transformers.AutoConfig.for_model(**CONFIGURATIONS["deepseek-v3.2-2L-16E"] | {"num_hidden_layers": 1})
    task = TASKS["prefill"](random_model(config, torch.device("meta"), DTYPE), 1, 32768)
    sites = counts_of(task, opweld.explain.on("sm_90")).split(", ")
    assert [site for site in sites if "attention" in site] == ["sparse_attention 2/2"]


def test_every_default_benchmark_is_pinned():
    runs = {(each.model, each.task) for each in DEFAULT_WORKLOADS}
    assert {(name, task) for name, task in runs if task in ("prefill", "decode", "train")} <= PINNED.keys()


@pytest.mark.no_device
@pytest.mark.parametrize(
    ("rule", "name", "task"),
    [("norm", "llama-1b", "train"), ("rope", "gpt-oss-20b-4L", "decode")],
)
def test_a_rule_that_is_emptied_shows(rule, name, task, monkeypatch):
    monkeypatch.setattr(policy, rule, lambda setting, **sizes: None)
    changed = set(counts(name, task, opweld.explain.on("sm_90")).split(", ")) - set(PINNED[name, task].split(", "))
    assert [entry.split()[0] for entry in changed] == [rule]


def test_other_gpus_leave_a_prefills_products_to_cublas(monkeypatch):
    monkeypatch.setenv("OPWELD_POLICY", "always")  # A preview is of the default policy all the same.
    sites = "attention 0/1, glu 0/1, linear 1/5, norm 3/3, rope 1/1, unused_rows 1/1"
    assert counts("llama-1b", "prefill", opweld.explain.on("sm_120")) == sites


def test_an_old_gpu_has_nothing_fused_even_while_tracing():
    assert set(re.findall(r"(\d+)/", counts("qwen3.5-9b-4L", "decode", opweld.explain.on("sm_75")))) == {"0"}


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "task"), PINNED)
def test_the_preview_is_what_this_gpu_does(name, task, monkeypatch):
    monkeypatch.delenv("OPWELD_POLICY", raising=False)
    preview = opweld.explain.on("sm_{}{}".format(*torch.cuda.get_device_capability()))
    assert counts(name, task, preview) == counts(name, task, opweld.explain, "cuda")


@pytest.mark.parametrize("gpu", ["H100", "sm_9", 90, None])
def test_a_gpu_is_named_by_its_architecture(gpu):
    with pytest.raises(ValueError, match="must be an architecture"):
        opweld.explain.on(gpu)


def test_the_command_previews_too(monkeypatch, capsys):
    monkeypatch.setitem(CONFIGURATIONS, "short", CONFIGURATIONS["llama-1b"] | {"num_hidden_layers": 1})
    assert main(["explain", "short", "--on", "sm_80", "--tokens", "64"]) == 0
    output = capsys.readouterr().out
    assert "on sm_80" in output and "too small to gain" in output and re.search(r"attention +1 +0 +1", output)
    assert main(["explain", "short", "--on", "H100"]) == 2
