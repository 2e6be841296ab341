"""The API as a Litestar plugin with its controller, and as an app of its own."""

import os
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any, TypedDict, Unpack

from litestar import Litestar, Router, get
from litestar.config.app import AppConfig
from litestar.di import Provide
from litestar.openapi import OpenAPIConfig
from litestar.openapi.spec import Components, SecurityScheme
from litestar.plugins import InitPlugin
from litestar.types import ControllerRouterHandler

from perdure.client import Client
from perdure.principal import Principal
from perdure.server import console, problems, urls
from perdure.server.access import Access, Authenticate
from perdure.server.health import HealthRoutes
from perdure.server.protocols.routes import ProtocolRoutes
from perdure.server.routing import AnyRequest, anyone, principal_of
from perdure.server.service import STATE_KEY, Service
from perdure.server.sessions import SessionRoutes
from perdure.server.turns import TurnRoutes


class ServerOptions(TypedDict, total=False):
    """The keywords of `create_app` and `PerdurePlugin`.

    Attributes:
        authenticate: Sync or async, from Litestar's `Request` to a `Principal`, or to None for a 401.
        api_keys: Bearer keys and their owners. By default `PERDURE_API_KEYS`.
        temporal_ui: The address of the Temporal UI, for links. By default `PERDURE_TEMPORAL_UI`.
    """

    authenticate: Authenticate | None
    api_keys: Mapping[str, Principal] | None
    temporal_ui: str | None


class PerdureController(TurnRoutes, SessionRoutes, ProtocolRoutes, HealthRoutes):
    """All the routes. Subclass it to set `path`, `guards` or `middleware`. It needs `PerdurePlugin`."""

    tags = ("Perdure",)


class PerdurePlugin(InitPlugin):
    """Serves `PerdureController`, and injects `perdure_client` and `perdure_principal` into any handler.

    Args:
        client: Stays yours to close. By default one is made on first use, as by `Client.connect()`.
    """

    def __init__(self, client: Client | None = None, **options: Unpack[ServerOptions]) -> None:
        if unknown := options.keys() - ServerOptions.__annotations__.keys():
            raise TypeError(f"The server has no option {unknown.pop()!r}.")
        access = Access(options.get("authenticate"), options.get("api_keys"))
        self.service = Service(
            client, access, options.get("temporal_ui") or os.environ.get("PERDURE_TEMPORAL_UI")
        )

    def on_app_init(self, app_config: AppConfig) -> AppConfig:
        app_config.state[STATE_KEY] = self.service
        app_config.dependencies.setdefault("perdure_client", Provide(self.service.client))
        app_config.dependencies.setdefault("perdure_principal", Provide(principal_of))
        app_config.on_startup.append(_keep_slashes)
        app_config.on_shutdown.append(self.service.close)
        return app_config


def _keep_slashes(app: Litestar) -> None:
    """Not as middleware, which Litestar runs only after routing."""
    app.asgi_handler = urls.keeping_slashes(app.asgi_handler)


def create_app(client: Client | None = None, **options: Unpack[ServerOptions]) -> Litestar:
    """An ASGI app to serve, or to mount in FastAPI or Starlette. It takes what `PerdurePlugin` does."""
    # These need no key. A router of static files belongs here.
    public: list[ControllerRouterHandler] = [_description, console.router]
    app = Litestar(
        [PerdureController, Router("/", route_handlers=public, guards=[anyone], include_in_schema=False)],
        plugins=[PerdurePlugin(client, **options)],
        exception_handlers=problems.HANDLERS,
        openapi_config=None,  # Its pages load scripts from elsewhere, and its errors have another format.
        logging_config=None,  # The default would replace the host's.
        debug=False,
    )
    _keep_slashes(app)  # A mounted app is told of no start-up.
    return app


@get("/openapi.json")
async def _description(request: AnyRequest) -> dict[str, Any]:
    return {**_openapi(), "servers": [{"url": urls.prefix(request) or "/"}]}


@cache
def _openapi() -> dict[str, Any]:
    config = OpenAPIConfig(
        title="Perdure",
        version=version("perdure"),
        components=Components(security_schemes={"key": SecurityScheme(type="http", scheme="bearer")}),
        security=[{"key": []}, {}],
    )
    return Litestar(
        [PerdureController], openapi_config=config, logging_config=None
    ).openapi_schema.to_schema()
