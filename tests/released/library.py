"""Reads the surface of the Python API."""

import asyncio
import inspect
import tempfile

import asyncspec
from tests.released.commands import IGNORED_FLAGS, flags_in_help
from tests.released.surface import add_fields, new_surface

HELLO = [{"role": "user", "content": "Hello"}]
SMALL = {"threads": 1, "kv_cache_tokens": 2048}
# No signature lists these, so each is tried.
CHAT_OPTIONS = [
    "add_generation_prompt",
    "cache_salt",
    "chat_template_kwargs",
    "continue_final_message",
    "parallel_tool_calls",
    "prediction",
    "reasoning_effort",
    "tool_choice",
    "tools",
]
PROMPT_KEYS = ["cache_salt", "prediction", "prompt", "prompt_token_ids"]
PROTOCOL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def exports(model):
    surface = new_surface()
    names = [name for name in asyncspec.__all__ if hasattr(asyncspec, name)]
    surface["asyncspec"] = {*names, *{"__version__"} & {*dir(asyncspec)}}
    for name in names:
        exported = getattr(asyncspec, name)
        if inspect.isclass(exported):
            _add_class(surface, name, exported)
        elif callable(exported):
            surface[f"{name}()"] = _arguments(exported)
    return surface


def options(model):
    surface = new_surface()
    flags = [*flags_in_help("asyncspec", "serve"), *IGNORED_FLAGS]
    names = {flag[2:].partition("=")[0].replace("-", "_") for flag in flags if flag[:2] == "--" and ":" not in flag}
    names = (names | {"seed"}) - {"model"}
    with tempfile.TemporaryDirectory() as no_model:
        surface["LLM()"] = _known(names, lambda given: asyncspec.LLM(no_model, **given))
        surface["AsyncEngine()"] = _known(names, lambda given: asyncspec.AsyncEngine(no_model, **given))

    with asyncspec.LLM(model, **SMALL) as llm:
        surface["LLM.chat()"] = _known(CHAT_OPTIONS, lambda given: llm.chat(HELLO, use_tqdm=False, **given))
        surface["LLM.generate() prompt"] = _known(PROMPT_KEYS, lambda given: llm.generate(given, use_tqdm=False))

    async def chat(given):
        async for _ in engine.chat(HELLO, **given):
            pass

    with asyncio.Runner() as runner:
        engine = asyncspec.AsyncEngine(model, **SMALL)
        try:
            surface["AsyncEngine.chat()"] = _known(CHAT_OPTIONS, lambda given: runner.run(chat(given)))
        finally:
            runner.run(engine.close())
    return surface


def outputs(model):
    """Read from real outputs, because the classes inside them are internal."""
    params = asyncspec.SamplingParams(seed=0, max_tokens=200, logprobs=1, prompt_logprobs=1)
    tools = [{"type": "function", "function": {"name": "wait"}}]
    with asyncspec.LLM(model, **SMALL) as llm:
        [output] = llm.chat(HELLO, params, tools=tools, tool_choice="required", use_tqdm=False)
        values = {"output": output, "stats()": llm.stats(), "RequestError": asyncspec.RequestError("No.")}
    surface = new_surface()
    for name, value in values.items():
        add_fields(surface, name, _plain(value))
    return surface


def _add_class(surface, name, kind):
    is_error = issubclass(kind, Exception)
    if not is_error or inspect.isfunction(kind.__init__):
        surface[f"{name}()"] = _arguments(kind)
    if is_error:
        surface[name] |= {f"base:{base.__name__}" for base in kind.__mro__[1:-2] if base.__module__ == "builtins"}
    for member in set(dir(kind)) - set(dir(Exception) if is_error else ()):
        if member.startswith("_") and member not in PROTOCOL_METHODS:
            continue
        value = getattr(kind, member)
        surface[name].add(f"{member}()" if callable(value) else member)
        if callable(value) and member not in PROTOCOL_METHODS:
            surface[f"{name}.{member}()"] = _arguments(value)


def _arguments(function):
    items = set()
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters, 1):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            items.add(f"{each.name}#{position}")
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            literal = isinstance(each.default, str | int | float | None)
            items.add(f"{each.name}={each.default!r}" if literal else each.name)
    return items


def _known(names, call):
    """The names that `call` does not refuse in the words that it has for a made-up one. Their value is a wrong one."""

    def refusal(name):
        try:
            call({name: [[0]]})
        except (asyncspec.StartupError, ValueError, TypeError) as error:
            return str(error)
        return ""

    opening, named, _ = refusal("made_up").partition("made_up")
    assert named, "An unknown option must be refused by name, or the known ones cannot be told from it."
    return {name for name in names if opening + name not in refusal(name)}


def _plain(value):
    """Objects as dicts of their public data. The keys of a real dict are data, so only its values are kept."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple | dict):
        return [_plain(each) for each in (value.values() if isinstance(value, dict) else value)]
    members = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
    return {name: _plain(member) for name, member in members.items() if not callable(member)}
