"""Who may talk to the server, and how much they may say. It stands before the API, pages and sockets."""

import base64
import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trueup.pipeline.serving.errors import refusal

MAX_BYTES = 1_000_000
TOO_LARGE = f"The request is larger than {MAX_BYTES:,} bytes. Shorten it."
COOKIE = "trueup_pass"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Access:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app, self._key = app, key and key.encode()
        # Not every browser sends its password to a WebSocket. This opens the pages only.
        self._pass = self._key and hmac.new(self._key, b"pages", "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if response := self._refusal(HTTPConnection(scope)):
            return await (
                response(scope, receive, send)
                if scope["type"] == "http"
                else send({"type": "websocket.close"})
            )
        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > MAX_BYTES:
                raise HTTPException(413, TOO_LARGE)
            return message

        async def guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["X-Frame-Options"] = "DENY"  # or another site could have labels clicked
                if self._pass and not scope["path"].startswith("/v1/"):
                    headers.append("Set-Cookie", f"{COOKIE}={self._pass}; Path=/; HttpOnly; SameSite=Strict")
            await send(message)

        return await self._app(scope, counted, guarded)

    def _refusal(self, connection: HTTPConnection) -> Response | None:
        headers = connection.headers
        try:
            host, origin = urlsplit(f"//{headers.get('host', '')}"), urlsplit(headers.get("origin", ""))
        except ValueError:
            return refusal(400, "The Host or Origin header is not valid.")
        # A site that points its own name at this machine would otherwise count as the same origin.
        rebound = not self._key and not is_loopback(host.hostname or "")
        foreign = (
            headers.get("sec-fetch-site") in ("cross-site", "same-site")
            and headers.get("sec-fetch-dest") != "document"
        )
        if rebound or foreign or ("origin" in headers and origin.netloc != host.netloc):
            return refusal(403, "Requests from other websites, or under another host name, are refused.")
        if self._key and not self._admits(connection):
            return refusal(401, "The API key is missing or wrong.", "invalid_api_key")
        if int(headers.get("content-length", 0)) > MAX_BYTES:
            return refusal(413, TOO_LARGE)
        return None

    def _admits(self, connection: HTTPConnection) -> bool:
        assert self._key and self._pass
        scheme, _, given = connection.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        cookie = "" if connection.scope["path"].startswith("/v1/") else connection.cookies.get(COOKIE, "")
        return hmac.compare_digest(given, self._key) or hmac.compare_digest(
            cookie.encode(), self._pass.encode()
        )
