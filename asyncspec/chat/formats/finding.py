"""Decides on a model's format of calls, from all that its files and the user say."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat.formats import response_template
from asyncspec.chat.formats.known import BUILT_IN, BY_NAME, KNOWN, Known
from asyncspec.chat.formats.writing import written
from asyncspec.guides.calls.triggers import squeezed
from asyncspec.types.format import CallFormat


class Evidence(Struct, frozen=True):
    named: str | None  # by the user
    learnt: CallFormat | None
    shows_tools: bool
    shows_calls: bool
    source: str  # of the template
    response_template: Any


class Found(Struct, frozen=True):
    formats: list[CallFormat]  # the first is the one that prompts use
    name: str
    origin: str | None  # None if nothing was found


def find_format(evidence: Evidence) -> Found:
    learnt, named = evidence.learnt, BY_NAME.get(evidence.named or "")
    hinted = next((known for known in KNOWN if known.hint and known.hint in evidence.source), None)
    if named and not (learnt and _has_kin(named, learnt)):
        if evidence.shows_tools or evidence.shows_calls:
            return Found(named.formats, evidence.named or "", "--tool-call-parser")
        # A model that was never trained to call does best with the built-in prompt as it is.
        return Found([BUILT_IN, *named.formats], f"built-in JSON or {evidence.named}", "--tool-call-parser")
    if learnt:
        same = [known for known in KNOWN if _sample(known.formats[0]) == _sample(learnt)]
        family = next((known for known in (*same, named, hinted) if known and _has_kin(known, learnt)), None)
        others = [form for form in (family.formats if family else []) if _start(form) != _start(learnt)]
        return Found([learnt, *others], _name(family, learnt), "the template")
    if evidence.response_template and (form := response_template.call_format(evidence.response_template)):
        family = next((known for known in KNOWN if known.formats[0] == form), None)
        return Found(family.formats if family else [form], _name(family, form), "the response template")
    if hinted and evidence.shows_tools and not evidence.shows_calls:
        return Found(hinted.formats, _name(hinted, hinted.formats[0]), "the template's prompt")
    return Found([BUILT_IN], "built-in JSON", None)


def _has_kin(known: Known, learnt: CallFormat) -> bool:
    """One name covers a family's versions, and the template knows best which is this model's."""

    def traits(form: CallFormat) -> object:
        return form.marker, form.is_json, form.parameters and form.parameters.before_key

    return traits(learnt) in map(traits, known.formats)


def _start(form: CallFormat) -> object:
    return form.marker or squeezed(form.opening + form.head)


def _sample(form: CallFormat) -> str:
    return written(replace(form, closing=""), [("name", {"key": "text", "number": 1})]).replace(
        "\n", "" if form.is_json else "\n"
    )


def _name(family: Known | None, form: CallFormat) -> str:
    if family:
        return family.names.split()[0]
    syntax = "JSON" if not form.parameters else "tags" if form.parameters.after_value else "Python"
    return f"{syntax} after {' '.join(form.marker.split())}" if form.marker else syntax
