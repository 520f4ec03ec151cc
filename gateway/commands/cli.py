"""The `asyncspec` command. A command reads its flags before any heavy import, so help and refusals are quick."""

import os
import signal
import sys

import asyncspec
from asyncspec.types.errors import StartupError
from gateway.commands.arguments import Parser, read_settings


def _serve(arguments: list[str]) -> None:
    engine, gateway = read_settings(arguments, os.environ)

    from gateway.commands.serve import serve

    serve(engine, gateway)


_COMMANDS = {
    "serve": (_serve, "serve a model over OpenAI's API"),
}


def main() -> None:
    parser = Parser(prog="asyncspec", description="An LLM server with speculative and guided decoding.")
    parser.add_argument("--version", action="version", version=asyncspec.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, text) in _COMMANDS.items():
        commands.add_parser(name, help=text)
    try:
        run, _ = _COMMANDS[parser.parse_args(sys.argv[1:2]).command]
        run(sys.argv[2:])
    except StartupError as error:
        sys.exit(f"asyncspec: {error}")
    except MemoryError:
        sys.exit("asyncspec: There is too little memory for this model.")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
