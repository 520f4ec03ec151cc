"""vLLM's option names, as keyword arguments or as flags, turned into settings."""

import difflib
import json
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from asyncspec.engine.vllm_options import IGNORED, IGNORED_AT, LIMITED, OBJECTS, RENAMED, SYNONYMS
from asyncspec.types.config import EngineConfig
from asyncspec.types.errors import StartupError

logger = logging.getLogger(__name__)

SpeculativeMethod = Literal["ngram", "suffix", "draft_model"]
# Options that are checked like settings, and then folded into others.
FOLDED: dict[str, Any] = {"spec_method": SpeculativeMethod, "rope_scaling": dict[str, Any] | None, "rope_theta": float}

_SHORT_COUNT = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kKmMgG])|\d{1,3}(?:_\d{3}){1,6}")
_MULTIPLIERS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list[str]: "a list of texts"}


def engine_config(options: Mapping[str, Any]) -> EngineConfig:
    """None means that an option was not given. Raises StartupError, which names the options at fault."""
    return EngineConfig(**read_options(options, [EngineConfig]))


def read_options(
    options: Mapping[str, Any], settings: Sequence[type[msgspec.Struct]], spell: Callable[[str], str] = str
) -> dict[str, Any]:
    """Values for fields of the settings. One line names all that is ignored, and one StartupError all that is wrong."""
    reader = _Reader({field.name: field.type for each in settings for field in msgspec.structs.fields(each)}, spell)
    for name, value in options.items():
        reader.read(name, value, spell(name))
    values = reader.values
    if values.pop("spec_method", None) == "draft_model" and not values.get("speculative_model"):
        reader.problems.append("The speculative method draft_model needs a model.")
    if rope := {name: values.pop(name) for name in ("rope_scaling", "rope_theta") if name in values}:
        values["hf_overrides"] = rope | values.get("hf_overrides", {})
    if len(problems := reader.problems) > 1:
        raise StartupError("\n  ".join([f"{len(problems)} options cannot be used:", *problems]))
    if problems:
        raise StartupError(problems[0])
    if reader.ignored:
        logger.warning("Not needed here, and ignored: %s.", ", ".join(reader.ignored))
    return values


class _Reader:
    def __init__(self, types: dict[str, Any], spell: Callable[[str], str]) -> None:
        self.values: dict[str, Any] = {}
        self.ignored: list[str] = []
        self.problems: list[str] = []
        self._types = types | FOLDED
        self._spell = spell
        self._givers: dict[str, str] = {}  # of the values

    def read(self, name: str, value: Any, shown: str) -> None:
        """`shown` is the option as the user wrote it."""
        try:
            if value is not None:
                self._read(name, value, shown)
        except StartupError as error:
            self.problems.append(str(error))

    def _read(self, name: str, value: Any, shown: str) -> None:
        if name in IGNORED or str(value) in IGNORED_AT.get(name, ()):
            self.ignored.append(shown)
        elif name in LIMITED:
            _check_limit(name, value, shown)
            self.ignored.append(shown)
        elif name in OBJECTS:
            for key, each in _as_object(shown, value).items():
                if key not in OBJECTS[name]:
                    self.problems += [f"{shown} has no option {key} here."] * (each is not None)
                elif meant := OBJECTS[name][key]:
                    self.read(meant, each, f"{shown}.{key}")
                else:
                    self.ignored.append(f"{shown}.{key}")
        elif (field := RENAMED.get(name, name)) in self._types:
            value = convert_option(field, value, self._types[field], shown)
            if self.values.setdefault(field, value) != value:
                raise StartupError(f"{self._givers[field]} is {self.values[field]}, but {shown} makes it {value}.")
            self._givers[field] = shown
        else:
            known = () if name in RENAMED else {*self._types, *IGNORED, *LIMITED, *OBJECTS, *RENAMED}
            close = difflib.get_close_matches(shown, map(self._spell, known), n=1, cutoff=0.8)
            raise StartupError(f"There is no option {shown}" + (f"; did you mean {close[0]}?" if close else "."))


def _check_limit(name: str, value: object, shown: str) -> None:
    """The message leaves the value out, since some hold credentials."""
    allowed, reason = LIMITED[name]
    texts = [str(each).lower() for each in allowed]
    if str(value).lower() not in (*texts, "", "none", "{}", "[]"):
        verdict = f"can only be {' or '.join(texts)}" if texts not in ([], ["false"]) else "is not supported"
        raise StartupError(f"{shown} {verdict}: {reason}.")


def _as_object(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise StartupError(f"{name} is not JSON: {error}.") from None
    if not isinstance(value, Mapping):
        raise StartupError(f"{name} must be an object.")
    return {str(key): each for key, each in value.items()}


def convert_option(name: str, value: Any, kind: Any, shown: str | None = None) -> Any:
    """Checks a value against its type. A number or a truth value may be given as text."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is not None and dict[str, Any] in get_args(kind):
        return _as_object(shown or name, value)
    value = SYNONYMS.get(name, {}).get(str(value), value)
    if int in (kind, *get_args(kind)) and (short := _SHORT_COUNT.fullmatch(str(value))):
        value = int(Fraction(short[1]) * _MULTIPLIERS[short[2]]) if short[2] else int(value)
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        raise StartupError(f"{shown or name} must be {_describe(kind)}, not {value!r}.") from None


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(get_args(kind))}"
    if get_origin(kind) is Annotated:
        _, bounds = get_args(kind)
        return f"between {bounds.ge} and {bounds.le}"
    return _KINDS.get(kind) or _describe(get_args(kind)[0])
