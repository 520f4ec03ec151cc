"""What the gateway needs of an engine. The one in this process has it, and so has a fleet of replicas."""

from typing import Protocol

from asyncspec.checkpoint import Checkpoint
from asyncspec.config import EngineConfig
from asyncspec.engine import EngineInfo, Stream
from asyncspec.events import Stats
from asyncspec.request import Request
from asyncspec.tokenizer import Tokenizer


class AnyEngine(Protocol):
    """See `asyncspec.engine.Engine` for what each member means."""

    config: EngineConfig
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    info: EngineInfo

    @property
    def healthy(self) -> bool: ...

    def check_capacity(self) -> None: ...

    async def submit(self, request: Request) -> Stream: ...

    def stats(self) -> Stats: ...

    async def close(self) -> None: ...
