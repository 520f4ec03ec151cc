"""A template for each way of writing calls. Their markers are made up, so that no table can know them."""

_FRAME = """
{%- macro own(value) %}
{%- if value is string %}<q>{{ value }}<q>
{%- elif value is mapping %}{{ "{" }}
{%- for key, item in value | dictsort %}{{ key }}:{{ own(item) }}{{ "," if not loop.last }}{% endfor %}}
{%- elif value is sequence %}[{% for item in value %}{{ own(item) }}{{ "," if not loop.last }}{% endfor %}]
{%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}
{%- if tools %}Tools: {{ tools | tojson }}{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}
{%- if m.tool_calls %}OPENING
{%- for call in m.tool_calls %}{% set name, args = call.function.name, call.function.arguments %}CALL
{%- if not loop.last %}SEPARATOR{% endif %}{% endfor %}CLOSING{% endif %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant:{% endif %}"""
_RAW = "{{ value if value is string else value | tojson }}"


def template(call, opening="", separator="", closing=""):
    parts = {"OPENING": opening, "SEPARATOR": separator, "CLOSING": closing, "CALL": call}
    text = _FRAME
    for name, part in parts.items():
        text = text.replace(name, part.replace("\n", '{{ "\\n" }}'))
    return text


def _each(member, separator=""):
    return f"{{% for key, value in args.items() %}}{member}{{{{ '{separator}' if not loop.last }}}}{{% endfor %}}"


SYNTAXES = {
    "name inside": template('<do>\n{"tool": "{{ name }}", "with": {{ args | tojson }}}\n</do>', separator="\n"),
    "name outside": template("[DO]{{ name }}[WITH]{{ args | tojson }}"),
    "name as the key": template('{"{{ name }}": {{ args | tojson(sort_keys=true) }}}', "<do>[", ", ", "]</do>"),
    "no marker": template('{"tool": "{{ name }}", "with": {{ args | tojson }}}', "[", ", ", "]"),
    "numbered": template("<do>{{ name }}:{{ loop.index0 }}<with>{{ args | tojson }}</do>", "<all>", "", "</all>"),
    "short ids": template(
        "{{ raise_exception('Nine.') if call.id | length != 9 }}"
        "<do>{{ call.id }}<is>{{ name }}<with>{{ args | tojson }}"
    ),
    "arguments as text": template("<do={{ name }}>{{ '' + args }}</do>"),
    "tags": template("<do>\n<f={{ name }}>\n" + _each(f"<p={{{{ key }}}}>\n{_RAW}\n</p>\n") + "</f>\n</do>", "", "\n"),
    "keys and values": template("<do>{{ name }}" + _each("<k>{{ key }}</k><v>{{ value }}</v>") + "</do>"),
    "typed tags": template(
        '<f name="{{ name }}">'
        + _each(f'<p name="{{{{ key }}}}" text="{{{{ value is string }}}}">{_RAW}</p>')
        + "</f>",
        "<all>",
        "\n",
        "</all>",
    ),
    "python": template(
        "{{ name }}(" + _each("{{ key }}={{ ([value] | string)[1:-1] }}", ", ") + ")", "<do>[", ", ", "]"
    ),
    "own quotes": template("<do>call:{{ name }}{{ own(args) }}</do>"),
}

CHANNELS = """
{%- if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}
{%- if m.thinking and m.content and m.tool_calls %}{{ raise_exception("Text or thinking.") }}{% endif %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{%- if m.tool_calls %}{% set call = m.tool_calls[0].function %}
{{- "<|start|>assistant to=functions." + call.name }}<|channel|>commentary json<|message|>
{{- call.arguments | tojson }}<|im_end|>
{%- elif m.role == "assistant" %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|im_end|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
