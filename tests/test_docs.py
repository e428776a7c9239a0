"""Every Python example of the README and the manual runs. `GIVEN` has the variables that each takes for granted."""

import contextlib
import os
import re
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import save_file

import opweld
import opweld.flash_attn
from tests import reference
from tests.hf.speculative.test_mtp import published_weights
from tests.hf.vision.support import prompts, tiny_vision_language_model
from tests.models import VOCABULARY, padded_batch, tiny_model

ROOT = Path(__file__).parents[1]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Blocks whose parts are examples of their own, and what divides those.
LISTINGS = {"marlin_w8a16": "\n\n"}


def examples_of(page):
    text = page.read_text("utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    for block in blocks:
        line = text.count("\n", 0, block.start()) + 1
        divider = next((divider for piece, divider in LISTINGS.items() if piece in block[1]), "```")
        for part in filter(None, block[1].split(divider)):
            yield line, part
            line += (part + divider).count("\n")


def floats(dtype=torch.float16, **shapes):
    """`q__k=(2, 3)` gives both `q` and `k` that shape."""
    named = {name: shape for names, shape in shapes.items() for name in names.split("__")}
    return {name: (torch.rand(shape) / 4).to(DEVICE, dtype) for name, shape in named.items()}


def integers(values, dtype=torch.int32):
    return torch.as_tensor(values).to(DEVICE, dtype)


def language_model(family="llama", **settings):
    model = tiny_model(family, device=DEVICE, **{"num_hidden_layers": 1, "eos_token_id": None} | settings)
    batch = padded_batch(1, 3, DEVICE)
    return {"model": model, "inputs": batch, "input_ids": batch["input_ids"], "padding": batch["attention_mask"]}


def many_requests():
    given = language_model()
    return given | {"prompts": [[3, 4, 5], [6]], "new_weights": given["model"].state_dict()}


def checkpoint(quantized=False):
    given = language_model(hidden_size=128, intermediate_size=128, head_dim=32)
    saved = language_model(hidden_size=128, intermediate_size=128, head_dim=32)["model"]
    (opweld.quantize(saved, "int4") if quantized else saved).save_pretrained("path/or/hub-name")
    return given | {"name": "path/or/hub-name", "dense_model": given["model"]}


def encoder_checkpoint():
    given = language_model("bert")
    given["model"].save_pretrained("path/or/hub-name")
    return given | {"name": "path/or/hub-name"}


def vision_language_checkpoint():
    model = tiny_vision_language_model("qwen3_vl", DEVICE)
    model.save_pretrained("path/or/hub-name")
    return {"name": "path/or/hub-name", "inputs": prompts(model, [[(2, 3)]], new=None)}


def with_mtp_head():
    given = language_model("qwen3_5_text", num_hidden_layers=2)
    save_file(published_weights(given["model"], stacked=True)[0], "model.safetensors")
    return given | {"name": "."}


def training():
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(3, VOCABULARY, (2, 12))]
    arguments = transformers.TrainingArguments("run", max_steps=1, save_strategy="no")
    return language_model() | {"Trainer": transformers.Trainer, "arguments": arguments, "data": rows}


def experts(width=128):
    routing = floats(topk_weights__weights=(3, 2)) | dict.fromkeys(("topk_ids", "ids"), integers([[0, 1]] * 3))
    return floats(x=(3, width), w13=(2, 2 * width, width), w2=(2, width, width)) | routing


def quantized_experts():
    given = experts() | floats(dense=(64, 128), bias=(64,)) | {"sizes": integers([1, 2])}
    return given | {name: opweld.QuantizedWeight.quantize(given[name], "int4") for name in ("w13", "w2")}


def compressed_layer():
    compressor = floats(x=(1, 8, 32), wkv__wgate=(256, 32), ape=(4, 256), norm_weight=(128,), sin__cos=(1, 2, 64))
    indexer = floats(index_q=(1, 8, 4, 32), index_keys=(1, 2, 1, 32), head_weights=(1, 8, 4))
    return compressor | indexer | floats(q=(1, 8, 4, 128), kv=(1, 8, 1, 128)) | floats(torch.float32, sinks=(4,))


def attention(tokens=4, **more):
    return floats(q=(2, 32, tokens, 128), k__v=(2, 8, tokens, 128)) | more


def filled_cache():
    mask = torch.ones(2, 1, 1, 4, dtype=torch.bool, device=DEVICE)
    return attention(1, cache=opweld.KVCache(*floats(k__v=(2, 8, 4, 128)).values()), mask=mask, capacity=4)


AUTO = {"AutoModelForCausalLM": transformers.AutoModelForCausalLM}

# By page, and then by a piece of the example. The first that is found in it serves.
GIVEN = {
    "README": {"explain": lambda: checkpoint(quantized=True) | floats(x=(2, 16), weight=(16,)), "": language_model},
    "backend": {"attention_mask=padding).past": lambda: language_model("deepseek_v4"), "": language_model},
    "batching": {"": many_requests},
    "checkpoints": {"": lambda: checkpoint(quantized=True)},
    "compatibility": {
        "flash_attn_with_kvcache(": lambda: (
            floats(q__k__v=(2, 1, 2, 64), k_cache__v_cache=(2, 256, 2, 64), cos__sin=(256, 32))
            | {"cache_seqlens": integers([3, 5]), "table": integers([[1], [0]])}
            | {"flash_attn_with_kvcache": opweld.flash_attn.flash_attn_with_kvcache}
        ),
        "": attention,
    },
    "distributed": {
        "": lambda: experts() | {"num_experts": 2, "capacity": 3, "group": None, "my_experts": lambda rows, _: rows}
    },
    "encoders": {"": encoder_checkpoint},
    "vision": {"": vision_language_checkpoint},
    "fine-tuning": {
        "Trainer": training,
        "linear_cross_entropy": lambda: (
            floats(x__teacher_x=(2, 16), weight__teacher_weight=(9, 16)) | {"target": integers([1, 8], torch.int64)}
        ),
        "peft": lambda: checkpoint(quantized=True),
        "": language_model,
    },
    "ops": {
        "add_rms_norm": lambda: attention() | floats(x__residual__gate__up=(3, 16), weight=(16,), cos__sin=(4, 64)),
        "varlen_attention": lambda: (
            floats(q__k__v=(2, 5, 64)) | dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), integers([0, 2, 5]))
        ),
        "summarize_mask": lambda: floats(q__k__v=(1, 2, 4, 64), mask=(1, 1, 4, 4)) | {"q_len": 4, "k_len": 4},
        "scaled_dot_product_attention": attention,
        "paged_attention": dict,
        "KVCache.allocate": lambda: attention(lengths=integers([0, 7])),
        "visible_range": filled_cache,
        "sample_tokens": lambda: floats(logits=(2, 300)),
        "fused_qkv": lambda: (
            experts()
            | floats(gain=(128,), q_weight__k_weight__v_weight__gate_weight__up_weight__down_weight=(128, 128))
        ),
        "gated_delta_rule": lambda: floats(
            q__k__v=(1, 3, 2, 16), x=(1, 3, 16), a_weight__b_weight=(2, 16), A_log__dt_bias=(2,)
        ),
        "opweld.moe_": lambda: experts() | floats(logits=(3, 2)) | {"k": 2},
        "": lambda: floats(a__x=(3, 16), b__weight=(16, 16), bias=(16,)),
    },
    "quantization": {
        "from_codes": lambda: (
            floats(scales=(16, 1))
            | {"codes": integers([[3] * 128] * 16, torch.uint8), "zeros": integers([[8]] * 16, torch.uint8)}
        ),
        "marlin_w4": lambda: (
            floats(inputs=(1, 1, 128), scales=(1, 1, 64))
            | {"qweight": integers(torch.ones(1, 16, 64)), "qzeros": integers(torch.ones(1, 1, 8))}
        ),
        "marlin_w8": lambda: (
            floats(inputs=(3, 1, 128), out=(3, 1, 64))
            | floats(torch.float32, scales=(1, 1, 64))
            | {"int8_weights": integers(torch.ones(1, 128, 64), torch.int8)}
        ),
        "": quantized_experts,
    },
    "sparse": {
        "opweld.compressor": compressed_layer,
        "opweld.indexer_topk": lambda: (
            floats(index_q=(1, 3, 2, 16), index_keys=(1, 3, 16), head_weights=(1, 3, 2))
            | floats(q_nope=(1, 3, 2, 32), q_rope=(1, 3, 2, 16), latents=(1, 3, 1, 32), rotary=(1, 3, 1, 16))
            | {"top_k": 2, "positions": integers([[0, 1, 2]])}
        ),
        "metadata": lambda: (
            floats(q=(1, 1, 4, 128), kv=(1, 256, 1, 128), entries=(1, 2, 1, 128))
            | {"lengths": integers([256]), "num_tokens": 1, "num_heads": 4}
        ),
        "blitz": lambda: attention(sabi=integers([[[[0]]]])),
        "hyper_connection": lambda: (
            floats(streams=(3, 2, 16))
            | floats(torch.float32, weight=(8, 32), base=(8,), scale=(3,))
            | floats(torch.float32, head_weight=(2, 32), head_base=(2,), head_scale=(1,))
            | {"block": torch.tanh}
        ),
    },
    "speculation": {
        "MTPHead": with_mtp_head,
        "": lambda: language_model() | {"smaller_model": language_model()["model"], "tokenizer": mock.Mock()},
    },
    "transformers": {"": lambda: checkpoint() | AUTO},
    "troubleshooting": {"": language_model},
}
EXAMPLES = {
    f"{page.stem}:{line}": (page, line, source)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for line, source in examples_of(page)
}


@contextlib.contextmanager
def one_rank(folder):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"):
        torch.distributed.init_process_group(None, f"file://{folder}/store", world_size=1, rank=0)
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()


def compiling(function, *args, **kwargs):
    with torch.compiler.set_stance("default"):
        return function(*args, **kwargs)


@pytest.mark.parametrize(("page", "line", "source"), EXAMPLES.values(), ids=EXAMPLES)
def test_an_example_runs(page, line, source, tmp_path, monkeypatch):
    """Other tests check what these calls compute, and compile them. So here they run eagerly, for few tokens."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPWELD_POLICY", "always")
    monkeypatch.setattr(opweld, "explain", partial(compiling, opweld.explain))
    torch.compiler.reset()
    make = next((make for piece, make in GIVEN.get(page.stem, {}).items() if piece in source), dict)
    source = source.replace(".cuda()", '.to("cuda")').replace('"cuda"', repr(DEVICE))
    source = source.replace("max_new_tokens=256", "max_new_tokens=4")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if "opweld.distributed" in source:
            stack.enter_context(one_rank(tmp_path))
        exec(compile("\n" * line + source, page, "exec"), {"torch": torch, "opweld": opweld} | make())


def test_troubleshooting_quotes_real_messages():
    """The first column of its tables has pieces of messages, with "..." for the parts that vary."""
    folders = ("opweld", "graph_passes", "custom_ops", "fake_impls")
    source = "".join(path.read_text("utf-8") for folder in folders for path in (ROOT / folder).rglob("*.py"))
    page = (ROOT / "docs" / "troubleshooting.md").read_text("utf-8")
    quotes = [
        quote for cell in re.findall(r"^\| (.*?) \|", page, re.MULTILINE) for quote in re.findall("`(.*?)`", cell)
    ]
    assert quotes
    assert [piece for quote in quotes for piece in quote.split("...") if piece.strip() not in source] == []


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text("utf-8") == reference.render(), "run `make reference`"


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them of the headings. It numbers those that repeat."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{earlier}" if (earlier := slugs[:i].count(slug)) else slug for i, slug in enumerate(slugs)}


PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])


def links_of(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path if path else page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    links = list(links_of(page))
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in links if anchor and anchor not in anchors_of(path)] == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert {page.resolve() for page in PAGES if page != readme} <= {path for path, _ in links_of(readme)}
