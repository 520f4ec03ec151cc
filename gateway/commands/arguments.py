"""The words after `asyncspec serve`, and those of a --config file, read into settings."""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NoReturn

from asyncspec.engine.vllm_options import IGNORED_LISTS
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError
from gateway.commands.config_file import config_words
from gateway.commands.flags import MAY_BE_BLANK, NAME_OF_ALIAS, SWITCHES, add_flags, flag
from gateway.settings import DEFAULT_MODEL, GatewayConfig, settings_from

_SWITCHES = {*map(flag, SWITCHES)}
_TRUTHS = ("true", "false")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message[0].upper()}{message[1:]}; see {self.prog} --help.")


def read_settings(arguments: Sequence[str], environment: Mapping[str, str]) -> tuple[EngineConfig, GatewayConfig]:
    parser = _parser()
    options = _parse(parser, arguments)
    if (path := options.pop("config", None)) is not None:
        try:
            options = _parse(parser, config_words(path)) | options
        except StartupError as error:
            raise StartupError(f"In the --config file {path}: {error}") from None
    if "model" not in options:
        for name in "served_model_names", "api_key", *IGNORED_LISTS:
            if len(options.get(name, ())) > 1:  # the last may be meant as the model
                shown = flag(name).replace("-names", "-name")
                raise StartupError(f"{shown} takes every word after it, so give MODEL before it.")
    if len(options.get("api_key", ())) == 1:
        [options["api_key"]] = options["api_key"]
    return settings_from(options, environment, flag)


def _parser() -> Parser:
    parser = Parser(
        prog="asyncspec serve",
        usage="%(prog)s [MODEL] [options]",
        description="Serves a model over OpenAI's and Anthropic's APIs, with a demo at /. "
        "In a flag, _ and - are the same. vLLM's other flags are accepted, or refused with the reason.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "positional_model", nargs="?", metavar="MODEL", help=f"a hub name or a folder (default: {DEFAULT_MODEL})"
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; those on the command line win")
    add_flags(parser)
    return parser


def _parse(parser: Parser, arguments: Sequence[str]) -> dict[str, Any]:
    """By the options' names. An unknown flag is among them, so that it is refused together with all else."""
    parsed, left = parser.parse_known_args(_normalised(arguments))
    options = {name: value for name, value in vars(parsed).items() if value is not None}
    options = {name: value for name, value in options.items() if name not in MAY_BE_BLANK or value not in ("", "None")}
    model = options.pop("positional_model", None)
    if unknown := [word.partition("=")[0].removeprefix("--") for word in left if _is_flag(word)]:
        return {"model": model or DEFAULT_MODEL} | options | dict.fromkeys(unknown, True)
    if left:
        word = "A word" if options.keys() & {"api_key", "hf_token"} else left[0]  # it may be a second key
        raise StartupError(f"{word} follows no flag, and the model is already given.")
    if model is not None and options.setdefault("model", model) != model:
        raise StartupError(f"Give one model, not {model} and {options['model']}.")
    return options


def _normalised(arguments: Sequence[str]) -> list[str]:
    """Flags get dashes for underscores, and those in vLLM's form `--name.key value` are gathered as JSON."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    words = iter(arguments)
    for word in words:
        head, equals, value = word.partition("=")
        name, *keys = head.split(".")
        if not _is_flag(word):
            plain.append(word)
        elif not keys:
            dashed = name.replace("_", "-")
            plain += [dashed, value] if dashed in _SWITCHES and value.lower() in _TRUTHS else [dashed + equals + value]
        elif (text := value if equals else next(words, None)) is None:
            raise StartupError(f"{head} needs a value.")
        else:
            _put(objects, [flag(NAME_OF_ALIAS.get(name, name)), *keys], text)
    return [*_without_truths(plain), *(f"{name}={json.dumps(fields)}" for name, fields in objects.items())]


def _without_truths(words: list[str]) -> list[str]:
    """Older releases of vLLM let true or false follow a switch."""
    kept: list[str] = []
    for before, word in pairwise(["", *words]):
        if before not in _SWITCHES or word.lower() not in _TRUTHS:
            kept.append(word)
        elif word.lower() == "false":
            kept[-1] = f"--no-{before[2:]}"
    return kept


def _is_flag(word: str) -> bool:
    return re.match(r"--?[A-Za-z][\w.+-]*(=|$)", word) is not None


def _put(fields: dict[str, Any], path: list[str], text: str) -> None:
    for key in path[:-1]:
        if not isinstance(fields := fields.setdefault(key, {}), dict):
            raise StartupError(f"{'.'.join(path)} is inside {key}, which already has a value.")
    if path[-1].endswith("+"):
        fields[path[-1][:-1]] = text.split(",")
        return
    try:
        fields[path[-1]] = json.loads(text)
    except ValueError:
        fields[path[-1]] = text
