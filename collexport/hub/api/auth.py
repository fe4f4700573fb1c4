"""Decides who may read from the hub, and who may send batches to it."""

import asyncio
import base64
import ipaddress
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import Request

from collexport.hub.api.limits import Refused
from collexport.network.socket_owners import client_uid
from collexport.protocol.wire import FROM_HEADER
from collexport.settings import split_address

_PROXY_HEADERS = {"forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"}
# A web page cannot set these. A browser adds the second only over TLS (so via a proxy) or to loopback.
_UNFORGEABLE_HEADERS = ("via", "sec-fetch-site")


def readers_only(
    token: str | None, is_on_loopback: bool, owner_uid: int | None = None
) -> Callable[[Request], Awaitable[None]]:
    """Return a dependency for routes. It asks for Basic authentication, so that a browser prompts.

    Without a token, a hub on loopback that has an owner admits only that user and root.
    """

    async def check(request: Request) -> None:
        if token is not None and not _has_token(request, token):
            raise Refused(
                401,
                "This hub wants its COLLEXPORT_READ_TOKEN. In a browser, reload the page and give the token "
                "as the password, with any user name. A program can also send it as a bearer token.",
                {"WWW-Authenticate": 'Basic realm="collexport"'},
            )
        if token is not None or not is_on_loopback:
            return
        if _may_be_from_another_site(request):
            raise Refused(
                421,
                "This hub is on loopback, and a page of another site could reach it by that site's name. "
                "Ask for localhost, or set COLLEXPORT_READ_TOKEN.",
            )
        if owner_uid is not None and await _uid_of_client(request) not in (owner_uid, 0):
            raise Refused(
                403,
                "This hub shows its job only to the user who runs it. To let others read, that user sets "
                "COLLEXPORT_READ_TOKEN for the job. The log of your own job has the URL of its hub.",
            )

    return check


def check_rank(request: Request, token: str | None) -> None:
    """Raise Refused unless the client may send. A proxy or a browser can bring anybody to loopback."""
    if token is not None and not _has_token(request, token):
        raise Refused(401, "wrong token: set COLLEXPORT_TOKEN to the hub's")
    if token is None and (_has_signs_of_a_proxy(request) or not _claims_loopback(request)):
        raise Refused(403, "ranks behind a proxy need a token: set COLLEXPORT_TOKEN for hub and job")
    if token is None and "origin" in request.headers:
        raise Refused(403, "this route is for ranks, and not for pages")


def is_direct(request: Request) -> bool:
    """Return whether no proxy is in between, so that a closed connection means that the node has gone."""
    with suppress(KeyError, ValueError):
        return bool(request.client and split_address(request.headers[FROM_HEADER]) == tuple(request.client))
    return not _has_signs_of_a_proxy(request)


async def _uid_of_client(request: Request) -> int | None:
    """On a node with much memory, the kernel takes tens of milliseconds to list its sockets."""
    return await asyncio.to_thread(client_uid, request.scope["client"], request.scope["server"])


def _has_signs_of_a_proxy(request: Request) -> bool:
    """By default nginx adds no header, but speaks HTTP/1.0."""
    return request.scope["http_version"] == "1.0" or not _PROXY_HEADERS.isdisjoint(request.headers.keys())


def _may_be_from_another_site(request: Request) -> bool:
    """Detect DNS rebinding: a site that points its name at 127.0.0.1 can read what answers there."""
    if request.scope["http_version"] == "1.0" or any(
        name in request.headers for name in _UNFORGEABLE_HEADERS
    ):
        return False
    try:
        host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return True
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return False
    return "." in host and not host.endswith(".localhost") and host != socket.gethostname().lower()


def _claims_loopback(request: Request) -> bool:
    with suppress(ValueError):
        address = request.headers.get(FROM_HEADER)
        return address is None or ipaddress.ip_address(split_address(address)[0]).is_loopback
    return False


def _has_token(request: Request, token: str) -> bool:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    shown = value.strip().encode() if scheme.lower() == "bearer" else b""
    if scheme.lower() == "basic":
        with suppress(ValueError):
            shown = base64.b64decode(value).partition(b":")[2]
    return secrets.compare_digest(shown, token.encode())
