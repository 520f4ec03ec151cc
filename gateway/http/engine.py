"""What the gateway needs of an engine. The one in this process has it, and so has a fleet of replicas."""

from typing import Protocol

from asyncspec.engine.loading import EngineInfo
from asyncspec.engine.stream import Stream
from asyncspec.types.config import EngineConfig
from asyncspec.types.events import Stats
from asyncspec.types.request import Request


class AnyEngine(Protocol):
    """See `asyncspec.engine.driver.Engine` for what each member means."""

    config: EngineConfig
    info: EngineInfo

    @property
    def healthy(self) -> bool: ...

    def check_capacity(self) -> None: ...

    async def submit(self, request: Request) -> Stream: ...

    def stats(self) -> Stats: ...

    async def close(self) -> None: ...
