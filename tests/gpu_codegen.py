"""Inductor's code for a GPU, without one. It is typed otherwise than the CPU's, and Triton may refuse it."""

import ast
import contextlib
import copy
import re
import runpy

import torch
from torch._inductor import compile_fx, config
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.graph import GraphLowering
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

_AS_ON_A_GPU = {"cpu_backend": "triton", "triton.persistent_reductions": False, "pattern_matcher": False}
_IMPORT = re.compile(r"^(?:import triton|from torch._inductor.runtime).*", re.MULTILINE)
_FUNCTION = re.compile(r"@triton.jit\ndef .*\n(?: .*\n|\n)+")
_KERNEL = re.compile(r"'signature': (\{.*?\}).*?@triton.jit\ndef (\w+)", re.DOTALL)


class _Generated(BaseException):
    """Carries the code past Inductor's handlers, and out of a compilation that could not go on."""


@contextlib.contextmanager
def checking_each_graph(monkeypatch, folder):
    """In this block Inductor's graphs also go through Triton's front end. Gives the list of their kernels' names."""
    names, compile_graph = [], compile_fx.fx_codegen_and_compile

    def stop(lowering):
        raise _Generated(lowering.codegen()[0].value)

    def compile_twice(module, *arguments, **settings):
        twin = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        twin.meta = dict(module.meta)
        try:
            with monkeypatch.context() as patch, config.patch(_AS_ON_A_GPU):
                patch.setattr(GraphLowering, "compile_to_module", stop)
                patch.setattr(TritonKernel, "inductor_meta_common", staticmethod(dict))
                patch.setattr("torch._inductor.scheduler.has_triton", lambda: True)
                compile_graph(twin, *arguments, **settings)
        except _Generated as generated:
            names.extend(_parse(str(generated), folder / f"kernels_{len(names)}.py"))
        return compile_graph(module, *arguments, **settings)

    monkeypatch.setattr(compile_fx, "fx_codegen_and_compile", compile_twice)
    with config.patch(force_disable_caches=True):
        yield names


def _parse(code, path):
    path.write_text("\n".join([*re.findall(_IMPORT, code), *re.findall(_FUNCTION, code)]))
    functions = runpy.run_path(path)
    for signature, name in re.findall(_KERNEL, code):
        _lower(functions[name], ast.literal_eval(signature))
        yield name


def _lower(kernel, signature):
    constants = {argument: 16 for argument, kind in signature.items() if kind == "constexpr"}
    target, context = GPUTarget("cuda", 90, 32), ir.context()
    backend = make_backend(target)
    options = backend.parse_options({})
    ir.load_dialects(context)
    backend.load_dialects(context)
    code = ASTSource(kernel, signature, constants)
    code.make_ir(target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context)
