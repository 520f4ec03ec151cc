"""The errors that callers handle. Each message is one plain sentence that names the cause."""


class StartupError(Exception):
    """The model or the settings cannot be served."""


class UnsupportedError(Exception):
    """One runner cannot serve the model. The message is a clause, to follow "The runner cannot serve NAME: "."""

    @classmethod
    def lacking(cls, feature: str) -> "UnsupportedError":
        return cls(f"its kernels do not implement {feature}")


class RequestError(ValueError):
    """The request cannot be served as written. `param` names the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class OverloadedError(Exception):
    """The queue is full. The same request may succeed later."""


class EngineError(Exception):
    """An accepted request failed, or the engine has stopped."""


class UnavailableError(EngineError):
    """The server is at fault, being stopped, stuck or too busy. The same request may succeed later, or elsewhere."""


class GuideError(Exception):
    """A guide cannot continue, or a finished reply breaks its constraint."""


def first_line(error: BaseException) -> str:
    """A library's error as a clause for one of these messages."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
