"""Which replica gets a request: the one that requests like it go to, unless that one is busier than the rest."""

from collections.abc import Iterable
from hashlib import blake2b

import msgspec

from asyncspec.types.request import Request
from gateway.replicas.link import Link

_PREFIX_TOKENS = 64  # past a chat template's default system prompt, and within a conversation's first turn or two
_IMBALANCE = 1.25  # of the least load; so a request never shares a replica while another is idle


def affinity(request: Request) -> bytes:
    """Equal for requests that gain from one another's compiled guide, suffix index and cached pages."""
    alike = request.params.structured_outputs or request.prompt[:_PREFIX_TOKENS]
    return blake2b(msgspec.json.encode([request.cache_salt, alike])).digest()


def choose(links: Iterable[Link], affinity: bytes) -> Link | None:
    """Rendezvous hashing: every ingress agrees, and a replica that comes or goes moves only its own share."""
    links = list(links)
    limit = min((link.load for link in links), default=0) * _IMBALANCE
    roomy = [link for link in links if link.load <= limit]
    return max(roomy, key=lambda link: blake2b(affinity + link.address.secret).digest(), default=None)
