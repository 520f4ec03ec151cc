"""`--root-path`: the routes answer under it too, so a proxy may strip it or pass it on."""

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


def also_under(prefix: str, app: ASGIApp) -> ASGIApp:
    async def without_prefix(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path == prefix and scope["type"] == "http":  # the demo's links are relative, so it needs the slash
            await RedirectResponse(f"{prefix}/")(scope, receive, send)
        else:
            await app(
                {**scope, "path": path.removeprefix(prefix)} if path.startswith(f"{prefix}/") else scope, receive, send
            )

    return without_prefix if prefix else app
