"""The browser demo's files."""

from pathlib import Path

from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).with_name("web")  # the repository's web/: a link in a checkout, and a copy in a wheel
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def routes() -> list[Route]:
    """A route for each file. The files are read now, so that no path from a client reaches the file system."""
    return [
        Route(
            "/" if file.name == "index.html" else f"/{file.name}",
            Response(file.read_bytes(), headers=_HEADERS, media_type=media_type),
            methods=["GET"],
            include_in_schema=False,
        )
        for file in _FOLDER.iterdir()
        if (media_type := _MEDIA_TYPES.get(file.suffix))
    ]
