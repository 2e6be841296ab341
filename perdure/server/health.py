"""The route for load balancers."""

import asyncio

from litestar import Controller
from temporalio.service import RPCError

from perdure.errors import PerdureError, UnavailableError
from perdure.log import logger
from perdure.server.bodies import Health
from perdure.server.routing import AnyRequest, route
from perdure.server.service import Service

PATIENCE_SECONDS = 5


class HealthRoutes(Controller):
    @route("GET", "/health", public=True)
    async def health(self, request: AnyRequest) -> Health:
        """200 if the store and Temporal answer. It needs no key."""
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                client = await Service.of(request).client()
                await client.agents()
                await client.temporal.service_client.check_health()
        except (PerdureError, RPCError, TimeoutError) as error:
            logger().warning(f"The health check failed: {error!r}")
            raise UnavailableError("Temporal or the store does not answer. The log says which.") from None
        return Health(status="ok")
