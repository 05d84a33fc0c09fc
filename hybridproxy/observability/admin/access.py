"""Who may see more than the health routes."""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
from base64 import b64decode

from aiohttp import web

_NO_TOKEN = "Off loopback, this needs `admin_token` in the configuration file.\n"
_WRONG_TOKEN = "Send the admin token as a bearer token, or as the password of any user name.\n"


def offers(request: web.Request, token: str) -> bool:
    offered = _offered(request.headers.get("Authorization", ""))
    return hmac.compare_digest(offered, token.encode(errors="surrogateescape"))


def require_access(request: web.Request, token: str | None) -> None:
    if token:
        if not offers(request, token):
            challenge = {"WWW-Authenticate": 'Basic realm="hybridproxy", charset="UTF-8"'}
            raise web.HTTPUnauthorized(text=_WRONG_TOKEN, headers=challenge)
    # The host as well: any web site can point its own name at 127.0.0.1.
    elif not (_is_loopback(request.remote or "") and _is_local_name(request.host)):
        raise web.HTTPForbidden(text=_NO_TOKEN)
    if request.method == "POST" and request.headers.get("Sec-Fetch-Site") not in (
        None,
        "same-origin",
    ):
        raise web.HTTPForbidden(text="Another site may not send this form.\n")


def _offered(authorization: str) -> bytes:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode(errors="surrogateescape")
    with contextlib.suppress(ValueError):
        if scheme.lower() == "basic":
            return b64decode(credentials).partition(b":")[2]
    return b""


def _is_local_name(authority: str) -> bool:
    host = authority[1:].partition("]")[0] if authority[:1] == "[" else authority.partition(":")[0]
    return host.lower() in ("localhost", "0.0.0.0", "::") or _is_loopback(host)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False
