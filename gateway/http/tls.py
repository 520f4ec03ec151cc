"""The server's certificate, and what it asks of clients'."""

import os
import ssl
from contextlib import suppress
from typing import NoReturn

from asyncspec.types.errors import StartupError
from gateway.http.errors import logger
from gateway.settings import GatewayConfig


class Tls:
    def __init__(self, config: GatewayConfig) -> None:
        """Raises StartupError."""
        self._config = config
        given = {name: getattr(config, name) for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")}
        self._paths = {name: os.path.expanduser(path) for name, path in given.items() if path}
        self._stamps = self._read_stamps()
        self._context = self._load()

    def context(self) -> ssl.SSLContext:
        """For a new connection. Files that are being replaced may not fit together, so the old ones serve till then."""
        if self._config.enable_ssl_refresh and (stamps := self._read_stamps()) != self._stamps:
            self._stamps = stamps
            try:
                self._context = self._load()
            except StartupError as error:
                logger.warning("%s The previous certificate stays in use.", error)
        return self._context

    def _read_stamps(self) -> list[tuple[int, int]]:
        with suppress(OSError):
            return [(stat.st_ino, stat.st_ctime_ns) for stat in map(os.stat, self._paths.values())]
        return []

    def _load(self) -> ssl.SSLContext:
        paths, context = self._paths, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.VerifyMode(self._config.ssl_cert_reqs)
        subject = ""
        try:
            for name, path in paths.items():  # the ssl module does not say which file is missing
                subject = name  # not its value, which may be the key itself
                open(path).close()
            subject = "ssl_certfile and ssl_keyfile must be a certificate and its key, in PEM"
            context.load_cert_chain(paths["ssl_certfile"], paths.get("ssl_keyfile"), _no_password)
            if subject := "ssl_ca_certs" * ("ssl_ca_certs" in paths):
                context.load_verify_locations(paths[subject])
            if ciphers := self._config.ssl_ciphers:
                subject = "ssl_ciphers"
                context.set_ciphers(ciphers)
        except OSError as error:
            raise StartupError(f"TLS cannot be set up: {subject} ({error.args[-1].partition(' (_ssl')[0]}).") from None
        return context


def _no_password() -> NoReturn:
    raise StartupError("The TLS key is encrypted; give one without a password.")
