"""Forgives the stray slashes that come from joining a base URL and a path."""

from starlette.types import ASGIApp, Receive, Scope, Send


class TidyPaths:
    """Must come before the check of keys, so that it and the router see the same path. Dot segments are left alone."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            scope.setdefault("state", {})["path_as_sent"] = scope["path"]
            scope["path"] = "/" + "/".join(filter(None, scope["path"].split("/")))
        await self._app(scope, receive, send)
