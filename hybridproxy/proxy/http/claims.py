"""The accounts as which ClickHouse could take a request."""

from __future__ import annotations

import base64

from hybridproxy.proxy.hosts.gate import UNNAMED, Login
from hybridproxy.proxy.http.request import Request
from hybridproxy.sql.text import decoded


def login_of(request: Request) -> Login:
    return Login(request.user, _claimed_users(request), is_forwarded=True)


def _claimed_users(request: Request) -> set[str] | None:
    """None if the request has credentials whose account cannot be told.

    Releases differ in which of several names counts, so each that may is given.
    """
    in_headers = request.headers.getall("X-ClickHouse-User", [])
    in_url = [decoded(value) for name, value, _ in request.params if name == b"user"]
    users = {*in_headers, *(name.strip() for name in in_headers), *in_url}
    for authorization in request.headers.getall("Authorization", []):
        if authorization == "never":  # how ClickHouse's own pages switch the header off
            if not in_headers and not in_url:
                users.add(UNNAMED)
        elif (name := _basic_user(authorization)) is not None:
            users.add(name)
        else:
            return None
    # With a password in the URL, ClickHouse does not look at the Authorization header.
    if not users or (b"password" in request.first and not in_url):
        users.add(UNNAMED)
    return users


def _basic_user(authorization: str) -> str | None:
    scheme, _, token = authorization.partition(" ")
    if scheme.lower() != "basic":
        return None
    token = token.strip().rstrip("=")
    try:
        pair = base64.b64decode(token + "=" * (-len(token) % 4), validate=True)
    except ValueError:
        return None
    return decoded(pair.partition(b":")[0])
