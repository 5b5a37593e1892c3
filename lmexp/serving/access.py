"""Who may use the server."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from lmexp.serving.errors import ApiError

KEY_VARIABLE = "LMEXP_API_KEY"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class AccessGuard:
    """Any page that the user has open can send requests to loopback, so a server there needs guarding too."""

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self.app, self.key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (refusal.response() if refusal else self.app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        host = headers.get("host", "").lower()
        if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            return ApiError(403, "Requests from another site's pages are refused.", code="origin_not_allowed")
        if not self.key:
            # Another site can point its own name at loopback, and is then its own origin.
            message = f"Without a key, only localhost is served. Set {KEY_VARIABLE} where the server starts."
            return None if is_loopback(_host_name(host)) else ApiError(403, message, code="host_not_allowed")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), self.key.encode())
        if path.startswith("/v1/") and not is_right:  # the page itself is open, and asks for the key
            message = "The key is wrong or missing. Send it as Authorization: Bearer <key>."
            return ApiError(401, message, code="invalid_api_key")
        return None


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
