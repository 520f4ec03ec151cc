"""How the ingress talks to a replica: one TCP connection for each request, and one for the replica's reports.

A Ray call costs too much to make for each event, and cannot be paused. A connection also needs no message for a
cancellation or a death: in both cases it closes.

The ingress sends the replica's secret, then one frame: a Request as JSON, or nothing to ask for reports. After that it
sends only PAUSE and RESUME. The replica's frames are Messages as MessagePack, which keeps a logprob of -inf.
"""

import asyncio

import msgspec
from msgspec import Struct

from asyncspec.engine.loading import EngineInfo
from asyncspec.types.errors import EngineError, OverloadedError, RequestError, UnavailableError
from asyncspec.types.events import Event, Stats
from asyncspec.types.guide import GuideReport

PAUSE, RESUME = b"p", b"r"
SILENCE = 15.0  # seconds after which the other side counts as gone
GONE = (OSError, EOFError)  # what a connection raises then; TimeoutError is an OSError
_LENGTH_BYTES = 4


class Address(Struct, frozen=True):
    host: str
    port: int
    secret: bytes  # new for each replica, so it also tells one from its successor on the same port


class Report(Struct, tag=True):
    info: EngineInfo
    stats: Stats


class Accepted(Struct, tag=True):
    seed: int
    guide: GuideReport | None


class Progress(Struct, tag=True):
    event: Event


_ERRORS = {"unavailable": UnavailableError, "overloaded": OverloadedError}


class Failed(Struct, tag=True):
    kind: str
    message: str
    param: str | None = None

    @classmethod
    def of(cls, error: RequestError | OverloadedError | EngineError) -> "Failed":
        if isinstance(error, RequestError):
            return cls("request", str(error), error.param)
        return cls(next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), "engine"), str(error))

    def error(self) -> Exception:
        if self.kind == "request":
            return RequestError(self.message, self.param)
        return _ERRORS.get(self.kind, EngineError)(self.message)


Message = Report | Accepted | Progress | Failed
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(_LENGTH_BYTES) + payload


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(_LENGTH_BYTES)))


async def send(writer: asyncio.StreamWriter, message: Message) -> None:
    if writer.is_closing():  # uvloop would raise a RuntimeError
        raise ConnectionResetError
    writer.write(frame(msgspec.msgpack.encode(message)))
    await writer.drain()


async def receive(reader: asyncio.StreamReader) -> Message:
    """Raises the error that the replica sent, or one of GONE."""
    message = _decoder.decode(await read_frame(reader))
    if isinstance(message, Failed):
        raise message.error()
    return message
