"""The shop's order system, as an MCP server. It knows nothing of Perdure, and keeps its orders in memory."""

import asyncio

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, PositiveInt


class Order(BaseModel):
    item: str
    price: int
    days_since_delivery: int
    refunded: int = 0


ORDERS = {
    1001: Order(item="kettle", price=60, days_since_delivery=4),
    1002: Order(item="teapot", price=35, days_since_delivery=6),
    1003: Order(item="espresso machine", price=480, days_since_delivery=12),
    1004: Order(item="grinder", price=90, days_since_delivery=200),
}

server = MCPServer("orders", log_level="WARNING")


def order_of(number: int) -> Order:
    if number not in ORDERS:
        raise ToolError(f"There is no order {number}.")
    return ORDERS[number]


@server.tool()
async def find_order(order: int) -> Order:
    """Look an order up. Prices are in dollars."""
    await asyncio.sleep(0.5)  # As slow as a real one, which gives a customer time to think again.
    return order_of(order)


@server.tool()
async def refund(order: int, amount: PositiveInt) -> str:
    """Pay the customer back an amount in dollars. An order can be refunded once."""
    found = order_of(order)
    # With a second refund allowed, many small ones could get round the manager.
    if found.refunded or amount > found.price:
        raise ToolError(f"Order {order} cost ${found.price}, and ${found.refunded} has been refunded.")
    found.refunded = amount
    return f"Refunded ${amount} for the {found.item}."


if __name__ == "__main__":
    server.run()
