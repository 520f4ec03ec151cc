"""A light streaming client for any OpenAI-compatible server."""

import aiohttp
from msgspec import Struct

from loadtest.reply import Reply, ReplyError
from loadtest.workload import Body

DEFAULT_URL = "http://127.0.0.1:8000"
STREAMING = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
SILENCE_LIMIT = 900  # seconds; a saturated CPU server can keep a request waiting for minutes


class Server(Struct, frozen=True):
    name: str
    url: str  # with or without /v1
    extra: Body = {}  # fields for every request, which win over the request's own

    def route(self, path: str) -> str:
        return self.url.rstrip("/").removesuffix("/v1") + path


def open_session(api_key: str | None = None) -> aiohttp.ClientSession:
    """A connection per request: one kept alive can be closed by the server just as it is reused."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_read=SILENCE_LIMIT),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )


async def served_model(session: aiohttp.ClientSession, server: Server) -> str:
    try:
        async with session.get(server.route("/v1/models"), raise_for_status=True) as response:
            return str((await response.json())["data"][0]["id"])
    except (aiohttp.ClientError, LookupError, TypeError, ValueError) as error:
        raise ReplyError(f"{server.name} did not list its models: {error}") from None


async def chat(session: aiohttp.ClientSession, server: Server, body: Body) -> Reply:
    """Streams one chat completion to its end, or raises ReplyError."""
    reply = Reply()
    try:
        async with session.post(server.route("/v1/chat/completions"), json=body | STREAMING | server.extra) as response:
            if response.status != 200:
                raise ReplyError(f"HTTP {response.status}: {(await response.text(errors='replace'))[:400]}")
            async for line in response.content:
                reply.read_line(line)
        reply.check_complete()
    except (ReplyError, aiohttp.ClientError, TimeoutError) as error:
        raise ReplyError(f"A request to {server.name} failed. {str(error) or type(error).__name__}") from None
    return reply
