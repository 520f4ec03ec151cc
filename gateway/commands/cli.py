"""The `asyncspec` command. A command reads its flags before any heavy import, so help and refusals are quick."""

import logging
import os
import signal
import sys

import asyncspec
from asyncspec.types.errors import StartupError
from gateway.commands.arguments import Parser, read_settings
from gateway.commands.batch.flags import read_batch_flags
from gateway.commands.client.commands import chat, complete


def _serve(arguments: list[str]) -> None:
    engine, gateway = read_settings(arguments, os.environ)

    from gateway.commands.serve import serve

    serve(engine, gateway)


def _run_batch(arguments: list[str]) -> None:
    batch, rest = read_batch_flags(arguments)
    engine, gateway = read_settings(rest, os.environ)

    from gateway.commands.batch.job import run_batch

    run_batch(batch, engine, gateway)


def _learn(arguments: list[str]) -> None:
    from gateway.commands.learn.flags import read_learn_flags

    config, rest = read_learn_flags(arguments)
    engine, gateway = read_settings(rest, os.environ)

    from gateway.commands.learn.job import learn

    learn(config, engine, gateway)


_COMMANDS = {
    "serve": (_serve, "serve a model over OpenAI's and Anthropic's APIs"),
    "run-batch": (_run_batch, "answer a file of requests in OpenAI's batch format"),
    "learn": (_learn, "learn to guess a model's free text, which makes serving it faster"),
    "chat": (chat, "chat with a running server"),
    "complete": (complete, "have a running server continue texts"),
}


def main() -> None:
    parser = Parser(prog="asyncspec", description="An LLM server with speculative and guided decoding.")
    parser.add_argument("--version", action="version", version=asyncspec.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, text) in _COMMANDS.items():
        commands.add_parser(name, help=text)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        run, _ = _COMMANDS[parser.parse_args(sys.argv[1:2]).command]
        run(sys.argv[2:])
    except StartupError as error:
        sys.exit(f"asyncspec: {error}")
    except MemoryError:
        sys.exit("asyncspec: There is too little memory for this model.")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
