"""Writes docs/reference.md from the public docstrings: `make reference`."""

import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

PUBLIC_MODULES = ("opweld", "opweld.flash_attn", "opweld.distributed", "opweld.extend")
PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

<!-- `make reference` writes this page. Edit the docstrings. -->

Every public name, as `help()` shows it. [Call an op](ops.md) has examples, and what all the ops promise. In shapes,
B is the batch, S or T the tokens, and D the head size or the width."""


def exports(module_name):
    """By their names within `opweld`, less the modules."""
    module = import_module(module_name)
    named = {f"{module_name}.{name}".removeprefix("opweld."): getattr(module, name) for name in module.__all__}
    return {name: named[name] for name in sorted(named, key=str.lower) if not inspect.ismodule(named[name])}


def members(owner):
    """The documented methods and properties that opweld gives a class, or an object such as `explain`."""
    bases = (owner if inspect.isclass(owner) else type(owner)).__mro__
    names = [name for base in bases if base.__module__.startswith("opweld") for name in vars(base) if name[0] != "_"]
    found = {name: getattr(owner, name) for name in names}
    code = {name: each for name, each in found.items() if inspect.isroutine(each) or isinstance(each, property)}
    return {name: each for name, each in code.items() if each.__doc__}


def signature(name, target):
    if not callable(target):
        return f"opweld.{name}"
    text = str(inspect.signature(target)).replace("(self, ", "(")
    text = re.sub(r"ForwardRef\(('.*?')\)", r"\1", text.removesuffix(" -> None") if inspect.isclass(target) else text)
    text = re.sub(r"(?<=[:>] )'(.*?)'", r"\1", text).replace("'", '"')  # The quotes of an annotation go.
    text = re.sub(r"~|\b(\w+\.)+(?=[A-Z])", "", text)  # So does the module of a type.
    unbroken = re.sub(r" (?!\*|\w+:)", "\0", f"opweld.{name}{text}")
    return textwrap.fill(unbroken, 120, subsequent_indent="    ", break_on_hyphens=False).replace("\0", " ")


def markdown(docstring):
    """A section of a Google-style docstring becomes a list, or a paragraph if it names nothing."""

    def section(match):
        body = textwrap.dedent(match[2]).replace("\n    ", "\n  ")
        item = r"^((?:\w+, )*\w+): "
        return f"**{match[1]}**\n\n" + re.sub(item, lambda names: f"- `{names[1]}`: ", body, flags=re.MULTILINE)

    return re.sub(r"^(\w+):\n((?:    .*\n?)+)", section, docstring, flags=re.MULTILINE)


def entries(name, target, level=3):
    yield f"{'#' * level} {name}\n\n```py\n{signature(name, target)}\n```\n\n{markdown(inspect.getdoc(target))}"
    for member_name, member in members(target).items():
        yield from entries(f"{name}.{member_name}", member, level + 1)


def render():
    parts = [INTRODUCTION]
    for module_name in PUBLIC_MODULES:
        named = exports(module_name)
        index = ", ".join(f"[`{name}`](#{name.lower().replace('.', '')})" for name in named)
        parts += [f"## {module_name}", inspect.getdoc(import_module(module_name)), textwrap.fill(index, 120)]
        parts += [entry for name, target in named.items() for entry in entries(name, target)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
