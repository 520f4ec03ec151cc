"""Checks a reply against its request's constraint, with none of the server's code."""

import json
import re
from typing import Any

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

from loadtest.reply import Reply
from loadtest.workload import Body


def kind_of(body: Body) -> str:
    """One of tools, json, regex, choice and text. A grammar counts as text, since it is not checked."""
    return "tools" if body.get("tools") else next(iter(_formats(body)), "text")


def violation(body: Body, reply: Reply) -> str | None:
    """Why the reply breaks the request's constraint, or None. One cut by `max_tokens` usually does."""
    if reply.calls:
        return _calls_violation(body, reply)
    if body.get("tools") and body.get("tool_choice", "auto") not in ("auto", "none"):
        return "it calls no tool"
    formats = _formats(body)
    if "json" in formats:
        return _json_violation(formats["json"], reply.text)
    if "regex" in formats and not re.fullmatch(formats["regex"], reply.text):
        return "it does not match the regex"
    if "choice" in formats and reply.text not in formats["choice"]:
        return "it is none of the choices"
    return None


def _formats(body: Body) -> dict[str, Any]:
    structured = body.get("structured_outputs") or {}
    formats = {kind: structured.get(kind, body.get(f"guided_{kind}")) for kind in ("json", "regex", "choice")}
    response_format = body.get("response_format") or {}
    if response_format.get("type") == "json_schema":
        formats["json"] = response_format.get("json_schema", {}).get("schema", {})
    elif response_format.get("type") == "json_object" or structured.get("json_object"):
        formats["json"] = {"type": "object"}
    return {kind: value for kind, value in formats.items() if value is not None}


def _calls_violation(body: Body, reply: Reply) -> str | None:
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in body.get("tools", [])}
    choice = body.get("tool_choice")
    allowed = [choice["function"]["name"]] if isinstance(choice, dict) and "function" in choice else schemas
    for call in reply.calls.values():
        if call.name not in allowed:
            return f"it calls {call.name!r}, which was not offered"
        if problem := _json_violation(schemas[call.name], call.arguments):
            return problem
    return None


def _json_violation(schema: Any, text: str) -> str | None:
    schema = json.loads(schema) if isinstance(schema, str) else schema
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        validator(schema, registry=Registry()).validate(json.loads(text))  # an empty registry fetches no $ref
    except json.JSONDecodeError:
        return "it is not JSON"
    except jsonschema.ValidationError as error:
        return f"it breaks {error.validator} at {error.json_path}"
    except Unresolvable as error:
        return f"its schema refers to {error.ref}, which is not fetched"
    return None
