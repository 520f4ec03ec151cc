"""A checkpoint's chat templates, rendered as transformers renders them, without importing it."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.files import ModelFiles
from asyncspec.types.errors import RequestError, StartupError

TemplateMessage = dict[str, Any]  # a message as templates see it

_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_RESERVED = ("messages", "tools", "add_generation_prompt", "chat_template")
_END = "END_OF_OPEN_MESSAGE"


class Template:
    """One template, in a sandbox: it comes with the model, and is no more trusted than the model's code."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        try:
            self._template = _environment().from_string(source, globals=dict(special_tokens))
        except jinja2.TemplateSyntaxError as error:
            cause = (error.message or "").rstrip(".")
            raise StartupError(f"The chat template has an error on line {error.lineno}: {cause}.") from None

    @cached_property
    def variables(self) -> set[str]:
        """Those that it reads."""
        return jinja2.meta.find_undeclared_variables(_environment().parse(self.source))

    def render(
        self,
        messages: list[TemplateMessage],
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        for name in _RESERVED:
            if variables and name in variables:
                raise RequestError(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render({"documents": None, **(variables or {}), **given})
        except Exception as error:  # a template is a program, and can fail in any way
            cause = str(error).rstrip(".")
            raise RequestError(f"The chat template refused the messages: {cause}.", "messages") from None

    def render_open(
        self,
        messages: list[TemplateMessage],
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Up to the end of the last message's text, so that the model continues that message."""
        last = messages[-1] | {"content": f"{messages[-1]['content']}{_END} "}
        rendered = self.render([*messages[:-1], last], tools, variables, add_generation_prompt=False)
        text, found, rest = rendered.rpartition(_END)
        if not found:
            raise RequestError("The chat template leaves out the final message.", "continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()  # a template that trims messages trims this one too


def check_variables(defaults: dict[str, Any]) -> dict[str, Any]:
    for name in _RESERVED:
        if name in defaults:
            raise StartupError(f"default_chat_template_kwargs cannot set {name}.")
    return defaults


def load_templates(files: ModelFiles, override: str | None = None) -> dict[str, Template]:
    """The "default" and "tool_use" templates, where they exist.

    `override` replaces both. It is a template's text, its file, or the name of one of the checkpoint's.
    """
    sources = _sources(files.tokenizer_files) or _sources(files.checkpoint)
    if override:
        sources = {"default": sources.get(override) or _read_override(override)}
    tokens = {role: text for role in _TOKEN_ROLES if (text := files.tokenizer.special_token(role))}
    return {name: Template(sources[name], tokens) for name in ("default", "tool_use") if sources.get(name)}


def _sources(checkpoint: Checkpoint) -> dict[str, str]:
    """By name. Jinja files come before the entry in tokenizer_config.json, and that before the processor's."""
    if files := checkpoint.template_files():
        return {name: _read(path) for name, path in files.items()}
    entries = (
        checkpoint.read_json(file).get("chat_template") for file in ("tokenizer_config.json", "chat_template.json")
    )
    entry: Any = next(filter(None, entries), {})
    if isinstance(entry, list):
        return {named["name"]: named["template"] for named in entry}
    return {"default": entry} if isinstance(entry, str) else entry


def _read_override(override: str) -> str:
    is_text = "{{" in override or "{%" in override
    return override if is_text else _read(Path(override).expanduser())


def _read(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"The chat template {path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise StartupError(f"The chat template {path} is not UTF-8 text.") from None
    if not source.strip():
        raise StartupError(f"The chat template {path} is empty.")
    return source


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
