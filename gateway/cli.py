"""The `asyncspec` command. It imports the server only once the settings are known, so help and refusals are quick."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from msgspec.structs import replace

import asyncspec
from asyncspec.config import EngineConfig
from asyncspec.errors import StartupError
from asyncspec.host import available_cores
from asyncspec.options import build, engine_config, unknown_option
from gateway.flags import HELP, add_flags, flag
from gateway.settings import GatewayConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def main() -> None:
    try:
        engine, gateway = read_settings(sys.argv[1:], os.environ)

        from gateway.server import serve

        serve(engine, gateway)
    except StartupError as error:
        sys.exit(f"asyncspec: {error}")
    except MemoryError:
        sys.exit("asyncspec: There is too little memory for this model.")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def read_settings(arguments: Sequence[str], environment: Mapping[str, str]) -> tuple[EngineConfig, GatewayConfig]:
    parsed, unknown = _parser().parse_known_args([_with_dashes(argument) for argument in arguments])
    if unknown:
        _refuse(unknown)
    options = {name: value for name, value in vars(parsed).items() if value is not None}

    if len(options.get("served_model_names", ())) > 1 and not options.keys() & {"positional_model", "model"}:
        raise StartupError("--served-model-name takes every word after it, so give MODEL before it.")
    if "api_key" in options:
        options["api_key"], *others = options["api_key"]
        if others:  # vLLM takes several; here the second would become the model's name, and be sent to the hub
            raise StartupError("--api-key takes one key, so give MODEL before it.")

    model = options.pop("positional_model", options.get("model", DEFAULT_MODEL))
    if options.setdefault("model", model) != model:
        raise StartupError(f"Give one model, not {model} and {options['model']}.")
    return settings_from(options, environment)


def settings_from(
    given: Mapping[str, Any], environment: Mapping[str, str] = os.environ
) -> tuple[EngineConfig, GatewayConfig]:
    """From flags' names, without their leading dashes, and their values."""
    options = {name.replace("-", "_"): value for name, value in given.items() if value is not None}
    options.setdefault("model", DEFAULT_MODEL)
    if "served_model_name" in options:
        options["served_model_names"] = options.pop("served_model_name")
    for name in "served_model_names", "allowed_origins", "allowed_hosts":
        if not isinstance(options.setdefault(name, []), list):
            options[name] = [options[name]]
    options["allowed_origins"] = _origins(options["allowed_origins"])
    keys = (environment.get(name, "").strip() for name in ("ASYNCSPEC_API_KEY", "VLLM_API_KEY"))
    options.setdefault("api_key", next(filter(None, keys), None))

    own = {name: options.pop(name) for name in GatewayConfig.__struct_fields__ if name in options}
    engine, gateway = engine_config(options), build(GatewayConfig, own)
    if gateway.replicas and engine.threads is None:
        engine = replace(engine, threads=max(1, available_cores() // (gateway.replicas * engine.tensor_parallel_size)))
    return engine, gateway


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[0].upper()}{message[1:]}; see {self.prog} --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="asyncspec", description="An LLM server with speculative and guided decoding.")
    parser.add_argument("--version", action="version", version=asyncspec.__version__)
    serve = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "serve",
        help="serve a model over OpenAI's API",
        usage="%(prog)s [MODEL] [options]",
        description="Serves a model over OpenAI's API, with a demo at /. In a flag, _ and - are the same.",
        allow_abbrev=False,
    )
    serve.add_argument(
        "positional_model", nargs="?", metavar="MODEL", help=f"a hub name or a folder (default: {DEFAULT_MODEL})"
    )
    add_flags(serve)
    return parser


def _with_dashes(argument: str) -> str:
    name, equals, value = argument.partition("=")
    return name.replace("_", "-") + equals + value if name.startswith("--") else argument


def _refuse(unknown: list[str]) -> NoReturn:
    for argument in unknown:
        if argument.startswith("-"):
            known = [flag(name) for helps in HELP.values() for name in helps]
            raise StartupError(unknown_option(argument.partition("=")[0], known))
    raise StartupError(f"{unknown[0]} follows no flag, and the model is already given.")


def _origins(values: list[Any]) -> object:
    """vLLM takes them as one JSON array."""
    if len(values) != 1 or not str(values[0]).lstrip().startswith("["):
        return values
    try:
        return json.loads(values[0])
    except ValueError as error:
        raise StartupError(f"allowed_origins is not JSON: {error}.") from None
