"""ASGI middleware that checks the origin, the API key and the size of every request and WebSocket."""

import base64
import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trueup.pipeline.serving.errors import ApiError

MAX_BODY_BYTES = 1_000_000
TOO_LARGE = f"The request is larger than {MAX_BODY_BYTES:,} bytes. Shorten it."
COOKIE = "trueup_pass"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class AccessControl:
    """Without an API key, only requests to a loopback address are let through."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = (api_key or "").encode()
        # Not every browser sends its Basic credentials to a WebSocket, so the pages also accept a cookie.
        # The cookie is derived from the key, and gives no access to the API.
        self._cookie_value = hmac.new(self._api_key, b"pages", "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        error = self._reason_to_refuse(HTTPConnection(scope))
        if error is None:
            await self._app(scope, _with_size_limit(receive), self._with_headers(scope, send))
        elif scope["type"] == "http":
            await error.response()(scope, receive, send)
        else:
            await send({"type": "websocket.close"})

    def _with_headers(self, scope: Scope, send: Send) -> Send:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                # Another site could otherwise put the label page in a frame, and trick people into clicking.
                headers["X-Frame-Options"] = "DENY"
                if self._api_key and not _is_api_request(scope):
                    cookie = f"{COOKIE}={self._cookie_value}; Path=/; HttpOnly; SameSite=Strict"
                    headers.append("Set-Cookie", cookie)
            await send(message)

        return send_with_headers

    def _reason_to_refuse(self, connection: HTTPConnection) -> ApiError | None:
        headers = connection.headers
        try:
            host = urlsplit(f"//{headers.get('host', '')}")
            origin = urlsplit(headers.get("origin", ""))
        except ValueError:
            return ApiError(400, "The Host or Origin header is not valid.")
        # In DNS rebinding, a site points its own name at this machine so as to count as the same origin.
        may_be_rebinding = not self._api_key and not is_loopback(host.hostname or "")
        # Following a link from another site is allowed. Embedding or fetching from one is not.
        is_cross_site = (
            headers.get("sec-fetch-site") in ("cross-site", "same-site")
            and headers.get("sec-fetch-dest") != "document"
        )
        is_cross_origin = "origin" in headers and origin.netloc != host.netloc
        if may_be_rebinding or is_cross_site or is_cross_origin:
            return ApiError(403, "Requests from other websites, or under another host name, are refused.")
        if self._api_key and not (self._has_api_key(connection) or self._has_cookie(connection)):
            return ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return ApiError(413, TOO_LARGE)
        return None

    def _has_api_key(self, connection: HTTPConnection) -> bool:
        """The key may be a bearer token or, from a browser, the password of Basic authentication."""
        authorization = connection.headers.get("authorization", "").encode("latin-1")
        scheme, _, credentials = authorization.partition(b" ")
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                _, _, credentials = base64.b64decode(credentials).partition(b":")
        return hmac.compare_digest(credentials, self._api_key)

    def _has_cookie(self, connection: HTTPConnection) -> bool:
        if _is_api_request(connection.scope):
            return False
        return hmac.compare_digest(connection.cookies.get(COOKIE, "").encode(), self._cookie_value.encode())


def _is_api_request(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/")


def _with_size_limit(receive: Receive) -> Receive:
    """Count the body as it arrives, because a chunked request has no Content-Length to check."""
    received_bytes = 0

    async def receive_with_limit() -> Message:
        nonlocal received_bytes
        message = await receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > MAX_BODY_BYTES:
            raise HTTPException(413, TOO_LARGE)
        return message

    return receive_with_limit
