"""What is answered before the key is checked: a probe of the server's health, and a browser's preflight."""

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


def with_front(app: ASGIApp, has_key: bool) -> ASGIApp:
    """A page from any site may use the API if it has the key. Without a key, none may."""
    api = CORSMiddleware(app, ["*"], ["GET", "POST"], ["*"], expose_headers=["Retry-After"]) if has_key else app

    async def front(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health" and scope["method"] in ("GET", "HEAD"):
            await JSONResponse({"status": "ok"})(scope, receive, send)
        else:
            await (api if scope["path"].startswith("/v1/") else app)(scope, receive, send)

    return front
