"""The support desk: a support agent with a policy expert to consult, and an agent that triages tickets."""

import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import Literal

import offline
from pydantic import BaseModel

from perdure import Agent, Approval, tool
from perdure.mcp import MCPServer

HERE = Path(__file__).parent
MODEL = os.environ.get("PERDURE_MODEL")

large_refunds = Approval(
    when=lambda refund: refund["amount"] > 100, role="manager", expires=timedelta(days=3)
)

# A lookup may be repeated after a crash. A refund never is.
orders = MCPServer.stdio(
    sys.executable,
    [HERE / "orders_server.py"],
    idempotent=["find_order"],
    needs_approval={"refund": large_refunds},
)


@tool(idempotent=True)
def read_policy() -> str:
    """The shop's refund policy."""
    return "We refund an order in full within 30 days of delivery."


policy_expert = Agent(
    "policy_expert",
    model=MODEL or offline.policy_expert,
    description="Says whether a refund is allowed. Tell it how many days ago the order was delivered.",
    instructions="Read the policy. Answer yes or no, with the reason.",
    tools=[read_policy],
)

support = Agent(
    "support",
    model=MODEL or offline.support,
    description="Looks up orders and refunds them.",
    instructions="You are a shop's support agent. Before a refund, find the order and ask the policy expert.",
    tools=[orders, policy_expert.as_tool()],
)


class Triage(BaseModel):
    queue: Literal["refunds", "delivery", "accounts", "other"]
    urgent: bool


triage = Agent("triage", model=MODEL or offline.triage, instructions="Triage the ticket.", output_type=Triage)

agents = [support, triage]
