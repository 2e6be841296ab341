"""Holds the promises against the side-effect file, the store, and what users and viewers got."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from support.kit import assert_well_formed, shown, stored

from chaos.agent import FATAL
from perdure import FinalEvent, Memory, TaskStep, TextDelta, ToolCallEvent, ToolResultEvent


@dataclass
class Record:
    """One session, as the store has it after the campaign."""

    memory: Memory
    events: list
    status: str


@dataclass
class Verdict:
    violations: list[str] = field(default_factory=list)
    endings: Counter = field(default_factory=Counter)
    results: Counter = field(default_factory=Counter)
    unknown: Counter = field(default_factory=Counter)


class Judge:
    def __init__(self, lines, harmed):
        self.verdict = Verdict()
        self._harmed = harmed
        self._lines = defaultdict(lambda: defaultdict(list))
        for line in lines:
            self._lines[line.what][line.label].append(line)
        self._recorded = set()

    def require(self, holds, violation):
        if not holds:
            self.verdict.violations.append(violation)

    def session(self, user, viewers, record):
        name = user.session.id
        self.require(not user.stuck, f"Session {name} is stuck.")
        self.require(record.status == "idle", f"Session {name} was left {record.status}.")
        try:
            assert_well_formed(record.memory.messages)
        except AssertionError:
            self.require(False, f"The transcript of {name} is malformed.")
        self._turns(user, record)
        for viewer in viewers:
            self._viewer(name, viewer.events, record)
        # The events, unlike the memory, have the helpers' calls too.
        calls = {e.tool_call.id: e.tool_call for e in record.events if isinstance(e, ToolCallEvent)}
        for event in record.events:
            if isinstance(event, ToolResultEvent):
                self._call(calls[event.result.tool_call_id], event.result)

    def _turns(self, user, record):
        tasks = [step.turn_id for step in record.memory.steps if isinstance(step, TaskStep)]
        self.require(tasks == user.accepted, f"Messages {user.accepted} were accepted, but {tasks} ran.")
        finals = [event for event in record.events if isinstance(event, FinalEvent)]
        for turn_id in user.accepted:
            endings = [final.status for final in finals if final.turn_id == turn_id]
            self.require(endings, f"Turn {turn_id} has no ending.")
            self.require("completed" not in endings[:-1], f"Turn {turn_id} went on after its answer.")
        for final in finals:
            self.verdict.endings[final.status] += 1
            if final.status == "failed":
                self.require(final.error.type == FATAL.__name__, f"{final.turn_id} failed: {final.error}")
            elif final.status != "interrupted":
                self.require(final.answer.startswith(f"{final.turn_id}: "), f"Wrong answer: {final}")

    def _viewer(self, name, events, record):
        def milestones(events):
            """Only tokens may differ, since they are pruned."""
            return [
                event for event in events if not isinstance(event, TextDelta) and event.type != "step_reset"
            ]

        self.require(
            shown(events) == stored(record.memory), f"A viewer of {name} saw other text than is stored."
        )
        self.require(milestones(events) == milestones(record.events), f"A viewer of {name} got other events.")

    def _call(self, call, result):
        kind = result.error_kind or "ok"
        self.verdict.results[kind] += 1
        if call.name == "helper":
            self.verdict.unknown["helper left after an interrupt"] += kind == "outcome_unknown"
            self.require(
                kind != "execution" or FATAL.__name__ in result.content, f"A helper failed: {result}"
            )
            return
        label = call.arguments["label"]
        self.require(label not in self._recorded, f"{label} has two results.")
        self._recorded.add(label)
        begun, ended = self._lines["begin"][label], self._lines["end"][label]
        if kind == "ok":
            receipts = [line.detail for line in ended]
            self.require(result.content in receipts, f"{label} has a result that its body never gave.")
        elif kind == "outcome_unknown":
            self.verdict.unknown[self._why_unknown(begun, ended)] += 1
        else:
            expected = kind == "not_run" or (call.name, kind) == ("reserve", "execution")
            self.require(expected and not begun, f"{label} began {len(begun)} times, and has {result}")

    def _why_unknown(self, begun, ended):
        if not begun:
            return "lost before its effect"
        # The result is stored a little after the body's end, or after an outage of the store.
        until = ended[0].time + 10 if ended else float("inf")
        for pid, first, last in self._harmed:
            if pid == begun[0].pid and first <= until and last >= begun[0].time - 1:
                return "worker killed" if last - first < 0.1 else "worker frozen"
        return "worker unharmed"

    def side_effects(self):
        """After every session has been judged."""
        for label, lines in self._lines["begin"].items():
            self.require(len(lines) <= 1, f"The body of {label} ran {len(lines)} times.")
            self.require(label in self._recorded, f"{label} ran, and is not on record.")
        keys = {(line.label, line.detail) for lines in self._lines["key"].values() for line in lines}
        labels, distinct = ({pair[side] for pair in keys} for side in (0, 1))
        self.require(
            len(keys) == len(labels) == len(distinct), "Calls and idempotency keys are not one to one."
        )
        for label in self._lines["malformed"]:
            self.require(False, f"The provider got a malformed request in {label}.")
