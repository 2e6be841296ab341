"""What a turn has spent. A sub-agent spends from its own budget, if it has one, and from every ancestor's."""

from collections.abc import Iterator

from perdure.errors import BudgetExceededError
from perdure.messages import Usage
from perdure.policies import TurnBudget
from perdure.store import turns
from perdure.store.head import Spent
from perdure.store.ledger import Ledger


def _accounts(ledger: Ledger) -> Iterator[tuple[Ledger, TurnBudget, Spent]]:
    for holder in ledger.lineage:
        if budget := holder.turn.terms.budget or holder.head.rules.budget:
            yield holder, budget, holder.turn.spent


def clock(ledger: Ledger) -> float:
    return ledger.root.turn.spent.clock


def seconds_left(ledger: Ledger) -> float | None:
    left = [
        budget.timeout_seconds - (clock(ledger) - spent.clock_start)
        for _, budget, spent in _accounts(ledger)
        if budget.timeout_seconds
    ]
    return min(left, default=None)


def charge(ledger: Ledger, until: float, usage: Usage | None = None) -> None:
    """`until` is the clock at a call's start plus its duration, so calls that overlap count once."""
    ledger.root.turn.spent.clock = max(clock(ledger), until)
    for holder in ledger.lineage if usage else ():
        assert usage
        holder.turn.spent.tokens += usage.total_tokens
        holder.turn.usage = usage + holder.turn.usage
        holder.head.usage = usage + holder.head.usage


def afford(ledger: Ledger, *, steps: int = 0, tool_calls: int = 0) -> bool:
    """Charge for more work. Where a budget does not cover it, doom the turns that draw on it instead."""
    for holder, budget, spent in reversed(list(_accounts(ledger))):
        limit = None
        if budget.timeout_seconds and clock(ledger) - spent.clock_start >= budget.timeout_seconds:
            limit = "timeout_seconds"
        elif budget.max_tokens and spent.tokens >= budget.max_tokens:
            limit = "max_tokens"
        elif tool_calls and budget.max_tool_calls and spent.tool_calls + tool_calls > budget.max_tool_calls:
            limit = "max_tool_calls"
        elif steps and budget.max_steps and spent.steps + steps > budget.max_steps:
            ledger.turn.effort.last = True
            limit = "max_steps" if budget.on_max_steps == "fail" else None
        if limit:
            error = BudgetExceededError(
                f"The turn reached its budget of {limit}={getattr(budget, limit)}. "
                "Resume it for a fresh budget, or raise the limit in TurnBudget."
            )
            for doomed in ledger.lineage[: ledger.lineage.index(holder) + 1]:
                doomed.turn.verdict = turns.failed(error)
            return False
    for holder in ledger.lineage:
        holder.turn.spent.steps += steps
        holder.turn.spent.tool_calls += tool_calls
    return True
