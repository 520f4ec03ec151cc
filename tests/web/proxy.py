"""A reverse proxy on loopback that serves a server under a path prefix, over TLS, and that can freeze."""

import asyncio
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress

PREFIX = "/team/llm/"


class Proxy:
    def __init__(self, server, certificate):
        self.certificate = str(certificate)
        self.strays = []  # requests for paths outside the prefix
        self.url = None
        self.loop = None
        self._port = server.port
        self._flowing = asyncio.Event()
        self._flowing.set()

    def freeze(self):
        """Stops forwarding, and closes nothing."""
        self.loop.call_soon_threadsafe(self._flowing.clear)

    def thaw(self):
        self.loop.call_soon_threadsafe(self._flowing.set)

    def thaw_new_connections(self):
        """Those that are open stay frozen, as after a change of network."""
        self._flowing = asyncio.Event()
        self.thaw()

    async def serve(self, reader, writer):
        flowing = self._flowing
        with suppress(OSError, EOFError, asyncio.CancelledError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            method, path, rest = head.split(" ", 2)
            if path.startswith(PREFIX):
                if "upgrade: websocket" not in rest.lower():  # so that each request has its head rewritten
                    rest = rest.replace("\r\n", "\r\nConnection: close\r\n", 1)
                answers, upstream = await asyncio.open_connection("127.0.0.1", self._port)
                upstream.write(f"{method} /{path.removeprefix(PREFIX)} {rest}".encode())
                await asyncio.gather(_pipe(reader, upstream, flowing), _pipe(answers, writer, flowing))
            else:
                self.strays.append(path)
        writer.close()


async def _pipe(reader, writer, flowing):
    try:
        while data := await reader.read(2**16):
            await flowing.wait()
            writer.write(data)
    finally:
        writer.close()


@contextmanager
def proxy_for(server, folder):
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=proxy"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)

    proxy, listening, stopped = Proxy(server, certificate), threading.Event(), asyncio.Event()

    async def listen():
        listener = await asyncio.start_server(proxy.serve, "127.0.0.1", 0, ssl=tls)
        proxy.loop = asyncio.get_running_loop()
        proxy.url = f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}{PREFIX}"
        listening.set()
        await stopped.wait()
        listener.close()

    thread = threading.Thread(target=lambda: asyncio.run(listen()), daemon=True)
    thread.start()
    listening.wait()
    try:
        yield proxy
    finally:
        proxy.loop.call_soon_threadsafe(stopped.set)
        thread.join()
