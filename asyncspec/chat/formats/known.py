"""The formats of tool calls that have a name. Most others are learnt from their templates."""

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.types.format import INDEX, NAME, CallFormat, Parameters, json_calls

BUILT_IN = json_calls()


class Known(Struct, frozen=True):
    names: str  # vLLM's, with spaces between them
    formats: list[CallFormat]  # the first is the usual one; models of the family write the others too
    hint: str = ""  # text by which to know a template that does not show calls, or not in every form


def _python(opening: str = "", closing: str = "") -> CallFormat:
    return CallFormat(
        opening=f"{opening}[",
        head=f"{NAME}(",
        tail=")",
        separator=", ",
        closing=f"]{closing}",
        marker=opening,
        parameters=Parameters("", "=", separator=", "),
        quotes=('"', "'"),
    )


def _functions(tag: str, space: str) -> CallFormat:
    return CallFormat(
        head=f"<{tag}>\n<function={NAME}>\n",
        tail=f"\n</function>\n</{tag}>",
        separator="\n",
        marker=f"<{tag}>",
        parameters=Parameters("<parameter=", f">{space}", f"{space}</parameter>", "\n"),
    )


def _keys_and_values(space: str) -> CallFormat:
    return CallFormat(
        head=f"<tool_call>{NAME}{space}",
        tail=f"{space}</tool_call>",
        separator=space,
        marker="<tool_call>",
        parameters=Parameters("<arg_key>", f"</arg_key>{space}<arg_value>", "</arg_value>", space),
    )


def _invocations(block: str, prefix: str = "", after_key: str = '">', typed: str = "") -> CallFormat:
    others = dict.fromkeys(["number", "boolean", "null", "array", "object"], typed) if typed else {}
    return CallFormat(
        opening=f"<{block}>\n",
        head=f'<{prefix}invoke name="{NAME}">\n',
        tail=f"\n</{prefix}invoke>",
        separator="\n",
        closing=f"\n</{block}>",
        marker=f"<{block}>",
        parameters=Parameters(f'<{prefix}parameter name="', after_key, f"</{prefix}parameter>", "\n", others),
    )


def _section(opening: str, head: str, tail: str, closing: str) -> CallFormat:
    return CallFormat(opening=opening, head=head, tail=tail, closing=closing, marker=opening)


def _deepseek(head: str, tail: str = "") -> CallFormat:
    marks = [_wide(f"<|tool {part}|>") for part in ("calls begin", "call begin", "sep", "call end", "calls end")]
    return _section(marks[0], marks[1] + head.replace("|", marks[2]), tail + marks[3], marks[4])


def _dsml(block: str) -> CallFormat:
    prefix = _wide("|DSML|")
    return _invocations(prefix + block, prefix, '" string="true">', '" string="false">')


def _wide(text: str) -> str:
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


def _channel(marker: str, rest: str) -> CallFormat:
    return CallFormat(head=f"{marker}{NAME}{rest}<|message|>", separator=None, marker=marker)


def _gemma(opening: str, closing: str, quote: str) -> CallFormat:
    return CallFormat(head=f"{opening}call:{NAME}", tail=closing, marker=opening, quotes=(quote,), sorts_keys=True)


_BARE_LIST = json_calls(listed=True)
_FUNCTOOLS = replace(json_calls("functools", listed=True), marker="")
_PHI = [json_calls("<|tool_call|>", "<|/tool_call|>", listed=True), _FUNCTOOLS, _BARE_LIST]
_GRANITE = [json_calls("<|tool_call|>", listed=True), json_calls("<tool_call>", listed=True), _BARE_LIST]
_LLAMA = [json_calls(key="parameters"), json_calls("<|python_tag|>", key="parameters")]
_LLAMA.append(replace(_LLAMA[0], head='{"type": "function", ' + _LLAMA[0].head[1:]))
_HARMONY = [
    _channel("<|channel|>commentary to=functions.", " <|constrain|>json"),
    _channel("<|channel|>analysis to=functions.", " <|constrain|>json"),
    _channel("to=functions.", "<|channel|>commentary json"),
]
_MISTRAL = [CallFormat(head=f"[TOOL_CALLS]{NAME}[ARGS]", marker="[TOOL_CALLS]")]
_KIMI = _section(
    "<|tool_calls_section_begin|>",
    f"<|tool_call_begin|>functions.{NAME}:{INDEX}<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)

# A template gets the first entry whose hint it has.
KNOWN = [
    Known("phi4_mini_json", _PHI, "<|/tool|>"),
    Known("granite", _GRANITE, "<|tool_call|>"),
    Known("openai", _HARMONY, "<|channel|>commentary"),
    Known("kimi_k2", [_KIMI], "<|tool_calls_section_begin|>"),
    Known("lfm2", [_python("<|tool_call_start|>", "<|tool_call_end|>")], "List of tools: "),
    Known("qwen3_coder qwen3_xml mimo step3p5", [_functions("tool_call", "\n")], "<parameter="),
    Known("glm45", [_keys_and_values("\n")], "<arg_key>"),
    Known("hermes granite4", [json_calls("<tool_call>\n", "\n</tool_call>")], "<tool_call>"),
    Known("mistral", _MISTRAL, "[AVAILABLE_TOOLS]"),
    Known("llama3_json llama4_json", _LLAMA),
    Known("pythonic llama4_pythonic", [_python(), _python("<|python_start|>", "<|python_end|>")]),
    Known("glm47", [_keys_and_values("")]),
    Known("seed_oss", [_functions("seed:tool_call", "")]),
    Known("minimax_m2", [_invocations("minimax:tool_call")]),
    Known("deepseek_v3", [_deepseek(f"function|{NAME}\n```json\n", "\n```")]),
    Known("deepseek_v31", [_deepseek(f"{NAME}|")]),
    Known("deepseek_v32", [_dsml("function_calls")]),
    Known("deepseek_v4", [_dsml("tool_calls")]),
    Known("gemma4", [_gemma("<|tool_call>", "<tool_call|>", '<|"|>')]),
    Known("functiongemma", [_gemma("<start_function_call>", "<end_function_call>", "<escape>")]),
    Known("jamba hunyuan_a13b", [json_calls("<tool_calls>", "</tool_calls>", listed=True)]),
    Known("xlam", [_BARE_LIST]),
]
BY_NAME = {name: known for known in KNOWN for name in known.names.split()}
