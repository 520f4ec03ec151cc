"""Templates in the styles that models use, a conversation with tools, and a checkpoint without weights."""

import json

import msgspec

from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.messages import Message
from asyncspec.chat.prompt import Chat
from asyncspec.models.files import ModelFiles
from asyncspec.types.request import SamplingParams
from tests.models import CHAT_TEMPLATE, EOS_IDS, SPECIAL, byte_level_tokenizer

TAGGED_TEMPLATE = """
{%- for tool in tools or [] %}
Tool {{ tool.function.name + ": " + tool.function.description }} {{ tool.function.parameters | tojson }}
{% endfor %}
{% for m in messages %}
<|im_start|>{{ m.role }}
{% if m.reasoning_content is defined %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}"""

LLAMA_TEMPLATE = """
{{- bos_token }}
{% if tools is not none %}{{ tools | tojson(indent=2) }}{% endif %}
{% for m in messages %}
  {% if "tool_calls" in m %}
    {% if m.tool_calls | length > 1 %}{{ raise_exception("One call at a time.") }}{% endif %}
    {% set call = m.tool_calls[0].function %}
[assistant]{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}{{ eos_token }}
  {% else %}
[{{ m.role }}]{{ m.content | trim }}{{ eos_token }}
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""

ALTERNATING_TEMPLATE = """
{%- for m in messages %}
{% if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("Roles must alternate.") }}{% endif %}
[{{ m.role }}]{% generation %}{{ m.content }}{% endgeneration %}
{% endfor %}"""

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", "</tool_call>", 'a "}" b']}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Wind & <rain>.", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
HELLO = [{"role": "user", "content": "Hello."}]
# Lines of open text between fixed ones, as in the grammars of coding agents' patches.
EDITS = """
start: "== edits" LF edit+ "== done" LF?
edit: "new " path LF line+ | "gone " path LF
path: /(.+)/
line: ">" /(.*)/ LF -> text
%import common.LF
"""
EDITS_REGEX = r"== edits\n(new .+\n(>.*\n)+|gone .+\n)+== done\n?"


def history(*cities, encode=json.dumps):
    """A question, one message that calls for each city's weather, and the results."""
    calls = [
        {"id": city, "type": "function", "function": {"name": "weather", "arguments": encode({"city": city})}}
        for city in cities
    ]
    results = [{"role": "tool", "tool_call_id": city, "content": f"Sunny in {city}."} for city in cities]
    return [*HELLO, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def tokenizer_with(*markers):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(list(markers))
    return tokenizer


def open_chat(folder, template=CHAT_TEMPLATE, *, markers=(), tokenizer=None, settings=None, **options):
    (tokenizer or tokenizer_with(*markers)).save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"eos_token_id": EOS_IDS}))
    settings = {"bos_token": SPECIAL[0], "eos_token": SPECIAL[1], "chat_template": template} | (settings or {})
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Chat(ModelFiles(str(folder)), **options)


def prepare(chat, messages=HELLO, *, answer=None, **options):
    """From OpenAI's JSON, as a client sends it."""
    messages, options = msgspec.convert(messages, list[Message]), msgspec.convert(options, ChatOptions)
    return chat.prepare(Conversation(messages, options, SamplingParams(structured_outputs=answer)))
