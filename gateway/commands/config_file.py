"""A --config file: YAML with the flags' names for its keys, as vLLM reads it."""

import json
import re
from pathlib import Path

import yaml

from asyncspec.engine.options import convert_option
from asyncspec.types.errors import StartupError
from gateway.commands.flags import SINGLE_VALUED, SWITCHES, flag


def config_words(path: str) -> list[str]:
    """The flags that the file stands for. No message quotes the file, which may hold a key."""
    try:
        loader = yaml.SafeLoader(Path(path).expanduser().read_bytes())
        root = loader.get_single_node()
        if root is None:
            raise StartupError("it is empty.")
        if not isinstance(root, yaml.MappingNode):
            raise StartupError("each line must be a name and a value, as in `port: 8000`.")
        loader.flatten_mapping(root)
        entries = {str(key.value).lstrip("-").replace("-", "_"): node for key, node in root.value}
        return [word for name, node in entries.items() for word in _words(loader, name, node)]
    except OSError as error:
        raise StartupError(f"it cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        place = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = re.sub(r" '[^']{3,}'", "", str(error.problem))  # an alias or a tag, which a key may look like
        raise StartupError(f"this is not YAML: {problem}{place}.") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise StartupError(f"this is not YAML of plain values: {str(error).splitlines()[0]}.") from None


def _words(loader: yaml.SafeLoader, name: str, node: yaml.Node) -> list[str]:
    """A plain value stays as it is written, since YAML would read `off` as false and a key 0123 as 83."""
    value = loader.construct_object(node, deep=True)
    if value is None or value == []:
        return [f"{flag(name)}="] if name in ("api_key", "ssl_certfile") else []  # which are refused as empty
    if name == "config":
        raise StartupError("it cannot name another file.")
    if (switch := name if name in SWITCHES else name.removeprefix("no_")) in SWITCHES:
        is_on = convert_option(name, value, bool) == (switch == name)
        return [flag(switch if is_on else f"no_{switch}")]
    if isinstance(node, yaml.SequenceNode):
        if name in SINGLE_VALUED:
            raise StartupError(f"{name} takes one value, not a list.")
        return [f"{flag(name)}={_text(loader, item)}" for item in node.value]
    return [f"{flag(name)}={_text(loader, node)}"]


def _text(loader: yaml.SafeLoader, node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return json.dumps(loader.construct_object(node, deep=True), default=str)
