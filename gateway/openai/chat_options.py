"""Gives a request body the fields of ChatOptions. A Struct cannot inherit fields from two bases."""

from collections.abc import Callable

from msgspec import Struct, defstruct
from msgspec.structs import fields

from asyncspec.chat.conversation import ChatOptions


def with_chat_options(*, without: str | None = None) -> Callable[[type[Struct]], type[Struct]]:
    """A field that the body declares itself stays as it is. `ChatOptions.of` reads the options back, with types."""

    def extended(body: type[Struct]) -> type[Struct]:
        own = (*body.__struct_fields__, without)
        added = [(one.name, one.type, one.default) for one in fields(ChatOptions) if one.name not in own]
        return defstruct(body.__name__, added, bases=(body,), module=body.__module__, kw_only=True)

    return extended
