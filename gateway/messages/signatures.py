"""A thinking block's signature. It proves nothing: it carries reasoning that is not displayed to the next turn."""

import base64

from asyncspec.types.errors import RequestError

_PREFIX = "asyncspec.1."  # with the version of what follows


def signature_of(hidden: str) -> str:
    return _PREFIX + base64.b64encode(hidden.encode()).decode()


def hidden_in(signature: str) -> str:
    """Another server's signature holds nothing that can be read."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise RequestError("A thinking block's signature is damaged; send it back as it came.", "messages") from None
