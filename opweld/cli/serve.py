"""`opweld serve`: answer OpenAI's API with one model, for many clients at once."""

import argparse
import importlib
import ipaddress
import sys

import opweld
from opweld.cli.arguments import Commands, add_count
from opweld.cli.text_model import add_model_options, load_text_model

_LAST_PORT = 65535


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("serve", help="serve a model through OpenAI's API")
    add_model_options(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_port, default=8000, help="0 takes any that is free (default: %(default)s)")
    parser.add_argument("--name", help="what clients call the model (default: MODEL)")
    add_count(parser, "--max-new-tokens", "the limit for a request that sets none", 1024)
    parser.set_defaults(run=_run)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > _LAST_PORT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to {_LAST_PORT}")
    return int(text)


def _run(arguments: argparse.Namespace) -> int:
    for package in ("fastapi", "uvicorn", "openai", "transformers"):  # transformers hides which one it lacks.
        importlib.import_module(package)
    from opweld.hf.serving.server_internals import SERVER

    if not SERVER.is_on:
        raise ValueError(SERVER.reason)
    from opweld.hf.serving.served import serving
    from opweld.hf.serving.server import listen, server_for

    name = arguments.name or arguments.model
    with listen(arguments.host, arguments.port) as listener:  # First, so that a port in use costs no compilation.
        address, port, *_ = listener.getsockname()
        if not ipaddress.ip_address(address).is_loopback:
            print(
                "opweld: warning: there is no authentication, so whoever reaches this port is served", file=sys.stderr
            )
        model, tokenizer = load_text_model(arguments)
        opweld.accelerate(model, cache=arguments.cache)
        print("Compiling...", file=sys.stderr)
        with serving(name, model, tokenizer, arguments.max_new_tokens) as served:
            server, host = server_for(served), f"[{address}]" if ":" in address else address
            print(f"Serving {name} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
            server.run([listener])
    return 0
