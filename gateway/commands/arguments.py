"""The words after `asyncspec serve`, read into settings."""

import argparse
from collections.abc import Mapping, Sequence
from typing import NoReturn

from asyncspec.engine.options import unknown_option
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from gateway.commands.flags import HELP, add_flags, flag
from gateway.settings import DEFAULT_MODEL, GatewayConfig, settings_from


def read_settings(arguments: Sequence[str], environment: Mapping[str, str]) -> tuple[EngineConfig, GatewayConfig]:
    parsed, unknown = _parser().parse_known_args([_with_dashes(argument) for argument in arguments])
    if unknown:
        _refuse(unknown)
    options = {name: value for name, value in vars(parsed).items() if value is not None}

    if len(options.get("served_model_names", ())) > 1 and not options.keys() & {"positional_model", "model"}:
        raise StartupError("--served-model-name takes every word after it, so give MODEL before it.")
    if "api_key" in options:
        options["api_key"], *others = options["api_key"]
        if others:  # vLLM takes several keys
            raise StartupError("--api-key takes one key, so give MODEL before it.")

    model = options.pop("positional_model", options.get("model", DEFAULT_MODEL))
    if options.setdefault("model", model) != model:
        raise StartupError(f"Give one model, not {model} and {options['model']}.")
    return settings_from(options, environment)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[0].upper()}{message[1:]}; see {self.prog} --help.")


def _parser() -> argparse.ArgumentParser:
    serve = Parser(
        prog="asyncspec serve",
        usage="%(prog)s [MODEL] [options]",
        description="Serves a model over OpenAI's API, with a demo at /. In a flag, _ and - are the same.",
        allow_abbrev=False,
    )
    serve.add_argument(
        "positional_model", nargs="?", metavar="MODEL", help=f"a hub name or a folder (default: {DEFAULT_MODEL})"
    )
    add_flags(serve)
    return serve


def _with_dashes(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


def _refuse(unknown: list[str]) -> NoReturn:
    for argument in unknown:
        if argument.startswith("-"):
            known = [flag(name) for helps in HELP.values() for name in helps]
            raise StartupError(unknown_option(argument.partition("=")[0], known))
    raise StartupError(f"{unknown[0]} follows no flag, and the model is already given.")
