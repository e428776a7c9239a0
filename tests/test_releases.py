"""A release of torch, Triton or transformers that lacks a private name costs speed at most."""

import importlib
import inspect
import pkgutil
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import triton

import opweld
from opweld.custom_ops.runtime import features, triton_internals
from opweld.custom_ops.runtime.features import Feature, turned_off
from opweld.custom_ops.runtime.overrides import overridden
from opweld.graph_passes.compat import backend_internals

pytestmark = pytest.mark.newest

ROOT = Path(__file__).parents[1]
DECLARING = sorted(
    "opweld." + ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("opweld.")
    for folder in ("custom_ops", "graph_passes", "opweld")
    for path in (ROOT / folder).rglob("*.py")
    if " = Feature(" in path.read_text("utf-8")
)


@pytest.fixture
def declared(monkeypatch):
    """Features that are declared in the test, apart from the real ones."""
    for name in DECLARING:
        importlib.import_module(name)
    assert turned_off() == {}
    for feature in features.FEATURES.values():
        monkeypatch.setattr(feature, "_obstacle", None)
    monkeypatch.setattr(features, "FEATURES", {})
    return features.FEATURES


def run_again(module):
    features.FEATURES.clear()
    return runpy.run_path(sys.modules[module].__file__)


def take_away(patch, need):
    """An attribute of a class may not be deletable, so the name is also hidden from the search."""
    spellings, resolve = need.split(" or "), pkgutil.resolve_name
    for spelling in spellings:
        owner, _, last = spelling.replace(":", ".").rpartition(".")
        if last in vars(sys.modules.get(owner) or SimpleNamespace()):
            patch.delattr(sys.modules[owner], last)
    patch.setattr(pkgutil, "resolve_name", lambda name: resolve("torch:nothing" if name in spellings else name))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "opweld"]


@pytest.mark.parametrize("module", DECLARING)
def test_each_missing_name_turns_its_feature_off_with_one_line(module, declared, monkeypatch, caplog):
    run_again(module)
    needs = [(name, need) for name, each in declared.items() for need in each.needs if isinstance(need, str)]
    assert declared and turned_off() == {}
    for name, need in needs:
        caplog.clear()
        with monkeypatch.context() as patch:
            take_away(patch, need)
            run_again(module)
            assert (name in turned_off()) != declared[name].on_request
            assert not declared[name].is_on
            reason = turned_off()[name]
        assert reason.startswith(f"{need.replace(':', '.')} is missing, so ")
        assert warnings_in(caplog).count(f"opweld has turned off {name}: {reason}") == 1
        assert set(turned_off()) == {other for other, its_need in needs if its_need == need}


def test_an_unknown_release_of_triton_turns_off_what_may_change_under_its_name(declared, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.0.0")
    for module, name in (("gluon_internals", "GLUON"), ("triton_internals", "QUICK_LAUNCH")):
        assert "Triton 4.0.0 is not a release" in run_again(f"opweld.custom_ops.runtime.{module}")[name].reason


def test_a_missing_name_says_so_where_it_is_used(declared):
    feature = Feature("a feature", "nothing happens")
    missing = feature.get("torch:_nothing")
    assert not isinstance(1, missing) and feature.get("torch:_nothing or torch:add") is torch.add
    for use in (missing, feature.require):
        with pytest.raises(RuntimeError, match=r"torch\._nothing"):
            use()


def test_explain_gives_the_reason(declared):
    Feature("a feature", "it is slower", "torch:_nothing")
    report = opweld.explain(torch.nn.RMSNorm(8), torch.ones(2, 8))
    assert report.turned_off == {"a feature": "torch._nothing is missing, so it is slower"}
    assert report.matched == {"norm": 1} and "torch._nothing is missing" in str(report)


def test_explain_notices_a_backend_that_is_wrapped_in_a_new_way(declared, monkeypatch):
    monkeypatch.setattr(backend_internals, "_unwrapped", lambda compiler: compiler)
    assert opweld.explain(torch.nn.RMSNorm(8), torch.ones(2, 8)).matched == {"norm": 1}
    assert "is not where Dynamo used to keep it" in backend_internals.SEEING_THE_TRACER.reason


def with_names_missing(scenario):
    """Runs in a new process. A name that torch itself needs cannot be deleted, so it is hidden from the search."""
    import logging
    import os
    import pkgutil

    import torch
    import torch.nn.functional as F
    import triton.experimental.gluon.language as gl

    lines, resolve = [], pkgutil.resolve_name
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("opweld").addHandler(handler)

    def hide(name):
        import sys

        feature = sys._getframe(1).f_locals.get("self")
        kept = ("the rewrites", "the Gluon kernels", "running the kernels in Triton's interpreter")
        is_hidden = ":" in name and (scenario == "all" or feature.name not in kept)
        return resolve("torch:nothing" if is_hidden else name)

    pkgutil.resolve_name = hide
    del gl.NVMMASharedLayout
    import opweld
    from opweld.custom_ops.runtime import features
    from opweld.graph_passes.backend import backend
    from opweld.graph_passes.recording import recorded_rewrites

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)

    def assert_same(ours, theirs, *inputs, **tolerance):
        results = [(out, *torch.autograd.grad(out, inputs, torch.ones_like(out))) for out in (ours, theirs)]
        torch.testing.assert_close(*results, **tolerance)

    def norm(x, weight):
        return F.rms_norm(x, (64,), weight, 1e-6)

    for dtype in (torch.float32, torch.float64):  # The second runs the references, on a GPU too.
        x, weight = (torch.randn(size, dtype=dtype, device=device, requires_grad=True) for size in ((5, 64), 64))
        os.environ["TRITON_INTERPRET"] = str(int(device == "cpu"))
        for _ in range(3):  # Watched, and then replayed.
            assert_same(opweld.rms_norm(x, weight, 1e-6), norm(x, weight), x, weight)
        del os.environ["TRITON_INTERPRET"]
    if device == "cuda":  # Hopper would run this in Gluon.
        qkv = [torch.randn(1, 2, 256, 128, device=device).half().requires_grad_() for _ in range(3)]
        for _ in range(3):
            theirs = F.scaled_dot_product_attention(*qkv)
            assert_same(opweld.scaled_dot_product_attention(*qkv), theirs, *qkv, rtol=1e-2, atol=1e-2)

    x, weight = x.detach().float().requires_grad_(), weight.detach().float().requires_grad_()
    # Inductor still builds the graph, but compiles no C++.
    options = {"opweld.policy": "always", "fallback_by_default": True, "cpp.vec_isa_ok": False}
    with recorded_rewrites() as done:
        assert_same(torch.compile(norm, backend=backend, options=options)(x, weight), norm(x, weight), x, weight)
    report = opweld.explain(norm, x, weight)
    assert done.fused == report.matched == ({} if scenario == "all" else {"norm": 1})
    assert ("the rewrites" in report.turned_off) == (scenario == "all") and "the Gluon kernels" in report.turned_off
    assert len(report.turned_off) > 15 and report.turned_off == features.turned_off()
    said = [line for line in lines if not line.startswith("rewrote")]
    assert sorted(said) == sorted(f"opweld has turned off {name}: {why}" for name, why in report.turned_off.items())


@pytest.mark.parametrize("scenario", ["all", "all but those of the rewrites and the interpreter"])
def test_results_are_right_with_names_missing(scenario):
    script = f"{inspect.getsource(with_names_missing)}\nwith_names_missing({scenario!r})"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(("given", "expected"), [({}, True), ({"enable_fp_fusion": False}, False)])
def test_products_and_sums_are_fused_whatever_tritons_default(given, expected):
    class Kernel:
        arg_names, metadata = (), SimpleNamespace(tensordesc_meta=None)

        def warmup(self, grid, **options):
            self.asm, self.options = {}, options
            return self

    assert triton_internals.compile_for_launch(Kernel(), given).options == {"enable_fp_fusion": expected}


def test_an_override_is_seen_only_in_its_block_and_thread():
    module, seen = ModuleType("library"), []
    module.double = lambda x: 2 * x
    inside, may_leave = threading.Event(), threading.Event()

    def other():
        seen.append(module.double(1))
        with overridden(module, "double", lambda original, x: -original(x)):
            inside.set()
            may_leave.wait()
            seen.append(module.double(1))

    thread = threading.Thread(target=other)
    with overridden(module, "double", lambda original, x: original(x) + 1):
        thread.start()
        inside.wait()
        seen.append(module.double(1))
    seen.append(module.double(1))
    may_leave.set()
    thread.join()
    assert seen == [2, 3, 2, -2]
