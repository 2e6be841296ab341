"""A failed call becomes a result that the model can read, so it corrects itself and the turn goes on."""

import asyncio
import os

from perdure import Agent, ToolCall, ToolCallError, print_events, tool
from perdure.testing import ScriptedModel

PRICES = {"green-tea": 4.5, "coffee": 6.0}


@tool
def quote(product: str, quantity: int) -> float:
    """The price of a number of packs.

    Args:
        product: The product's code.
        quantity: How many packs.
    """
    if product not in PRICES:
        raise ToolCallError(f"There is no product {product!r}. The codes are: {', '.join(PRICES)}.")
    return PRICES[product] * quantity


script = [
    ToolCall("c1", "price", {}),
    ToolCall("c2", "quote", {"product": "tea", "quantity": "three"}),
    ToolCall("c3", "quote", {"product": "tea", "quantity": 3}),
    ToolCall("c4", "quote", {"product": "green-tea", "quantity": 3}),
    "Three packs of green tea cost $13.50.",
]
agent = Agent("shop", model=os.environ.get("PERDURE_MODEL") or ScriptedModel(script), tools=[quote])

if __name__ == "__main__":
    asyncio.run(print_events(agent.run("What do three packs of tea cost?", stream=True)))
