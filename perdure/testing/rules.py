"""The model contract, as rules that judge trials.

A rule yields one item for each thing it looked at: None if that was right, or else what was wrong.
A rule that yields nothing had nothing to judge.
"""

import json
from collections.abc import Callable, Iterator
from typing import get_args

from perdure.errors import ModelError
from perdure.messages import Delta, FinishReason
from perdure.testing.trials import FORECAST, FOREIGN, INSTRUCTIONS, WEATHER, Trial, Trials

Findings = Iterator[str | None]
RULES: dict[str, Callable[[Trials], Findings]] = {}


def _rule(function: Callable[[Trials], Findings]) -> Callable[[Trials], Findings]:
    RULES[function.__name__] = function
    return function


def _unless(holds: object, fault: str) -> str | None:
    return None if holds else fault


def _failure(trial: Trial) -> str | None:
    return _unless(trial.error is None, f"{trial.name} raised {type(trial.error).__name__}: {trial.error}")


@_rule
def answers_in_text(trials: Trials) -> Findings:
    for trial in filter(None, (trials.text, trials.follow_up)):
        said = trial.message and (trial.message.content or (trial.tools and trial.message.tool_calls))
        yield _failure(trial) or _unless(said, f"{trial.name} gave no text")


@_rule
def sends_system_prompt(trials: Trials) -> Findings:
    for trial in trials.real:
        if trial.exchanges:
            yield _unless(INSTRUCTIONS in trial.sent, f"the request of {trial.name} lacks the system prompt")


@_rule
def calls_tools(trials: Trials) -> Findings:
    if trial := trials.tool:
        calls = trial.message.tool_calls if trial.message else []
        reasons = [delta.finish_reason for delta in trial.real_deltas]
        yield (
            _failure(trial)
            or _unless(not trial.exchanges or WEATHER.name in trial.sent, "the request lacks the tool")
            or _unless(calls, "no tool was called; if the model cannot, set expects_tool_calls=False")
            or _unless(all(c.name == WEATHER.name and c.arguments for c in calls), f"the calls are {calls}")
            or _unless("tool_calls" in reasons, "the finish reason of a reply with calls is not tool_calls")
        )


@_rule
def sends_tool_results(trials: Trials) -> Findings:
    if trials.follow_up and trials.follow_up.exchanges:
        yield _unless(FORECAST in trials.follow_up.sent, "the follow-up's request lacks the tool's result")


@_rule
def leaves_inputs_alone(trials: Trials) -> Findings:
    for trial in trials.real:
        yield _unless(not trial.changed_inputs, f"{trial.name} changed the messages or tools")


@_rule
def deltas_carry_something(trials: Trials) -> Findings:
    for trial in trials.real:
        for delta in trial.deltas:
            yield _unless(
                isinstance(delta, Delta) and any(vars(delta).values()), f"{trial.name} gave {delta!r}"
            )


@_rule
def one_finish_reason(trials: Trials) -> Findings:
    for trial in trials.answered:
        reasons = [delta.finish_reason for delta in trial.real_deltas if delta.finish_reason]
        single = len(reasons) == 1 and reasons[0] in get_args(FinishReason)
        yield _unless(single, f"{trial.name} gave the finish reasons {reasons}")


@_rule
def usage_is_not_invented(trials: Trials) -> Findings:
    if trials.uncounted:
        usage = trials.uncounted.message and trials.uncounted.message.usage
        yield _unless(usage is None, f"{trials.uncounted.name} gave {usage}")


@_rule
def usage_is_a_running_total(trials: Trials) -> Findings:
    for trial in trials.answered:
        counts = [delta.usage.output_tokens for delta in trial.real_deltas if delta.usage]
        yield _unless([0, *counts] == sorted([0, *counts]), f"{trial.name} gave the output counts {counts}")


@_rule
def provider_data_is_json_under_one_key(trials: Trials) -> Findings:
    kept = [trial.message.provider_data for trial in trials.real if trial.message]
    for data in kept:
        try:
            survives = json.loads(json.dumps(data, allow_nan=False)) == data
        except (TypeError, ValueError):
            survives = False
        keys = sorted({key for other in kept for key in other})
        yield _unless(survives, f"{data!r} changes as JSON") or _unless(
            len(keys) <= 1, f"it has the keys {keys}"
        )


@_rule
def ignores_foreign_provider_data(trials: Trials) -> Findings:
    if trial := trials.foreign:
        yield _failure(trial) or _unless(FOREIGN not in trial.sent, "another adapter's data was sent")


@_rule
def reads_any_split(trials: Trials) -> Findings:
    if trial := trials.bytewise:
        whole, split = (
            (m.content, m.reasoning, m.usage) if m else None for m in (trials.text.message, trial.message)
        )
        yield _failure(trial) or _unless(whole == split, f"{trial.name} gave {split}, not {whole}")


@_rule
def notices_a_cut_reply(trials: Trials) -> Findings:
    if trials.cut:
        yield _unless(trials.cut.error, f"{trials.cut.name} raised no error")


@_rule
def raises_model_errors(trials: Trials) -> Findings:
    faults = [trials.unreachable, *trials.refused.values()]
    for trial in filter(None, [*trials.real, trials.cut, *faults]):
        if trial.error and not isinstance(trial.error, ModelError):
            yield f"{_failure(trial)}, which is not a ModelError"
        elif any(trial is fault for fault in faults):
            wanted = trial is not trials.refused[401]
            right = isinstance(trial.error, ModelError) and trial.error.retryable == wanted
            yield _unless(right, f"{trial.name} needs a ModelError with retryable={wanted}")


@_rule
def leaves_retries_to_the_loop(trials: Trials) -> Findings:
    for status, trial in trials.refused.items():
        if status != 401:  # Renewing a token and asking again is fair.
            yield _unless(len(trial.exchanges) <= 1, f"{trial.name} led to {len(trial.exchanges)} requests")
