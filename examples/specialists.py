"""A coordinator hands each turn to a specialist. One has a skill class, whose state lasts between turns."""

import asyncio
import os
from tempfile import TemporaryDirectory

import perdure
from perdure import Agent, AgentGroup, SkillController, ToolCall, ToolContext, print_events, tool
from perdure.testing import ScriptedModel


class Bookings(SkillController):
    instructions = "Book exactly what the traveller asks for, then confirm the whole trip."

    @tool
    def book(self, city: str, ctx: ToolContext) -> list[str]:
        """Book a night in a city, and list the whole trip."""
        ctx.state["trip"] = [*ctx.state.get("trip", []), city]  # `self` is shared by all sessions.
        return ctx.state["trip"]


def forecast(city: str) -> str:
    """Tomorrow's weather in a city."""
    return f"Rain in {city}."


def hand_to(specialist: str) -> ToolCall:
    return ToolCall("", "transfer_to_agent", {"target_agent": specialist})


script = [
    *(hand_to("hotels"), ToolCall("", "book", {"city": "Porto"}), "Porto is booked."),
    *(hand_to("weather"), ToolCall("", "forecast", {"city": "Porto"}), "Take an umbrella."),
    *(hand_to("hotels"), ToolCall("", "book", {"city": "Faro"}), "Porto, then Faro."),
]
model = os.environ.get("PERDURE_MODEL") or ScriptedModel(script)

agent = AgentGroup(
    Agent("travel", model=model, instructions="Hand each request to the right specialist."),
    [
        Agent("hotels", model=model, description="Books hotels.", skills=[Bookings]),
        Agent("weather", model=model, description="Gives forecasts.", tools=[forecast]),
    ],
)


async def main(folder: str) -> None:
    async with perdure.local(agent, path=folder) as client:
        session = client.session(agent)
        for message in ("Book a night in Porto.", "What will the weather be?", "Add a night in Faro."):
            print(f"> {message}")
            await print_events(session.stream(message))


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        asyncio.run(main(folder))
