import gzip
import json
from contextlib import suppress
from dataclasses import replace

import httpx
import pytest
import typer
from typer.testing import CliRunner
from wire_kit import ADAPTERS, HERE, KEY, THINK_THEN_CALL, adapter, collect, text_reply

from perdure.adapters import connections
from perdure.cli import models
from perdure.errors import ConfigurationError, ModelError
from perdure.messages import Delta, ToolCall, Usage
from perdure.testing import Exchange, RecordingTransport, ReplayTransport, ScriptedModel, check_model
from perdure.testing.rules import RULES

REAL = ["openai_chat", "openai_responses", "anthropic", "ollama"]
CHAT = HERE / "recordings/openai_chat.json"


def invented(api):
    return ReplayTransport(
        Exchange(body=body) for body in (text_reply(api), THINK_THEN_CALL[api], text_reply(api))
    )


def factory(api):
    return lambda transport: adapter(api, transport=transport)


def assert_all_rules_hold(report):
    report.raise_for_failures()
    assert [verdict.rule for verdict in report.verdicts if not verdict.skipped] == list(RULES)


@pytest.mark.parametrize("api", REAL)
async def test_an_adapter_passes_on_what_a_real_server_sent(api):
    assert_all_rules_hold(await check_model(factory(api), recorded=HERE / f"recordings/{api}.json"))


@pytest.mark.parametrize("api", ADAPTERS)
async def test_an_adapter_passes_on_replies_with_reasoning_and_again_on_their_recording(api, tmp_path):
    path = tmp_path / "new/calls.json"
    assert_all_rules_hold(await check_model(factory(api), live=True, transport=invented(api), record_to=path))
    assert_all_rules_hold(await check_model(factory(api), recorded=path))


def changing(change):
    async def stream(model, messages, tools):
        async for delta in model.stream(messages, tools):
            for changed in change(delta):
                yield changed

    return stream


def at_the_end(**fields):
    return changing(lambda delta: [replace(delta, **fields) if delta.finish_reason else delta])


def without(role):
    return lambda model, messages, tools: model.stream([m for m in messages if m.role != role], tools)


def popping(model, messages, tools):
    return model.stream([messages.pop(0), *messages], tools)


def leaking(model, messages, tools):
    model.extra_body = {"state": [message.provider_data for message in messages]}
    return model.stream(messages, tools)


def on_error(handle):
    async def stream(model, messages, tools):
        try:
            async for delta in model.stream(messages, tools):
                yield delta
        except ModelError as error:
            await handle(model, error)

    return stream


async def hide_a_cut(model, error):
    if "before it was complete" not in str(error):
        raise error


async def raise_another_kind(model, error):
    raise RuntimeError(error)


async def ask_again(model, error):
    with suppress(ModelError):
        await collect(model)
    raise error


def needing_whole_events(model, messages, tools):
    inner = model.transport

    async def handle(request):
        async with connections.send(request, inner) as response:
            chunks = [chunk async for chunk in response.aiter_bytes() if len(chunk) > 1]
        return httpx.Response(response.status_code, content=b"".join(chunks))

    return replace(model, transport=httpx.MockTransport(handle)).stream(messages, tools)


BROKEN = {
    "answers_in_text": changing(lambda delta: [Delta(reasoning=delta.content) if delta.content else delta]),
    "sends_system_prompt": without("system"),
    "calls_tools": at_the_end(finish_reason="stop"),
    "sends_tool_results": without("tool"),
    "leaves_inputs_alone": popping,
    "deltas_carry_something": changing(lambda delta: [Delta(content=""), delta]),
    "one_finish_reason": changing(lambda delta: [delta, delta] if delta.finish_reason else [delta]),
    "usage_is_not_invented": at_the_end(usage=Usage(0, 0)),
    "usage_is_a_running_total": changing(lambda d: [d, Delta(usage=Usage(0, 1))] if d.usage else [d]),
    "provider_data_is_json_under_one_key": at_the_end(provider_data={"mine": b"bytes"}),
    "ignores_foreign_provider_data": leaking,
    "reads_any_split": needing_whole_events,
    "notices_a_cut_reply": on_error(hide_a_cut),
    "raises_model_errors": on_error(raise_another_kind),
    "leaves_retries_to_the_loop": on_error(ask_again),
}


@pytest.mark.parametrize("rule", RULES)
async def test_each_rule_and_no_other_catches_the_adapter_that_breaks_it(rule):
    class Broken:
        def __init__(self, transport):
            self.model = adapter("openai_chat", transport=transport)

        def stream(self, messages, tools=()):
            return BROKEN[rule](self.model, messages, tools)

    report = await check_model(Broken, recorded=CHAT)
    assert [verdict.rule for verdict in report.failures] == [rule]
    assert not report.ok and f"FAIL  {rule}: " in str(report)
    with pytest.raises(AssertionError, match=rule):
        report.raise_for_failures()


async def test_rules_with_nothing_to_judge_are_skipped():
    script = ["Hello", ToolCall("a", "get_weather", {"city": "Paris"}), "Sunny"]
    assert (await check_model(lambda _: ScriptedModel(script), live=True)).ok
    report = await check_model(factory("openai_chat"), recorded=CHAT, expects_tool_calls=False)
    assert [v.rule for v in report.verdicts if v.skipped] == ["calls_tools", "sends_tool_results"]


@pytest.mark.parametrize(
    "source", [{}, {"live": True, "recorded": CHAT}, {"recorded": HERE / "none"}, {"recorded": __file__}]
)
async def test_the_checker_needs_one_sound_source_of_replies(source):
    with pytest.raises(ConfigurationError):
        await check_model(factory("openai_chat"), **source)


async def test_a_recording_holds_no_credential_and_a_readable_body(tmp_path):
    secrets = [KEY, "url-password", "query-secret", "header-secret", "cookie-secret", "body-secret"]
    body = gzip.compress(text_reply("anthropic", f"Your key is {KEY}").encode())
    answer = httpx.Response(
        200, headers={"content-encoding": "gzip", "set-cookie": "a=cookie-secret"}, content=body
    )
    model = adapter(
        "anthropic",
        base_url="https://me:url-password@host.test?odd=query-secret",
        headers={"x-odd": "header-secret"},
        extra_body={"api_key": "body-secret"},
        transport=RecordingTransport(tmp_path / "r.json", transport=httpx.MockTransport(lambda _: answer)),
    )
    assert (await collect(model)).text == f"Your key is {KEY}"
    assert not [secret for secret in secrets if secret in (tmp_path / "r.json").read_text()]
    replayed = await collect(adapter("anthropic", transport=ReplayTransport(tmp_path / "r.json")))
    assert replayed.text == "Your key is [redacted]"


def command(*arguments):
    app = typer.Typer()
    app.command()(models.check_model)
    app.command()(models.record)
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_the_commands_record_and_then_check_offline(tmp_path, monkeypatch):
    path, send, server = tmp_path / "r.json", connections.send, invented("gemini")
    monkeypatch.setattr(connections, "send", lambda request, own: send(request, own or server))
    assert command("record", "gemini:m", path, "--base-url", "http://host.test").exit_code == 0
    assert len(json.loads(path.read_text())["exchanges"]) == 3
    assert command("check-model", "gemini:m", "--recorded", path).exit_code == 0
    wrong = command("check-model", "anthropic:m", "--recorded", path)
    assert (wrong.exit_code, "FAIL  answers_in_text" in wrong.output) == (1, True)
    before = path.read_text()
    assert command("record", "gemini:m", path, "--base-url", "http://host.test").exit_code == 1
    assert path.read_text() == before


def test_the_command_takes_a_factory_of_the_users_own(tmp_path, monkeypatch):
    source = (
        "from perdure.adapters import *\nbuild = lambda t: OpenAIChatModel('m', api_key='k', transport=t)"
    )
    (tmp_path / "own_adapter.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert command("check-model", "own_adapter:build", "--recorded", CHAT).exit_code == 0
    assert command("check-model", "own_adapter:missing", "--recorded", CHAT).exit_code == 2


async def test_the_adapter_in_the_manual_keeps_the_contract_and_the_manual_lists_every_rule():
    page = (HERE.parents[1] / "docs/writing-an-adapter.md").read_text()
    exec(page.split("```python\n")[1].partition("```")[0], example := {})
    hello, call = (
        {"text": "Hello", "calls": []},
        {"id": "1", "name": "get_weather", "arguments": {"city": "Paris"}},
    )
    server = ReplayTransport(
        Exchange(body=json.dumps(r)) for r in (hello, {"text": "", "calls": [call]}, hello)
    )
    assert_all_rules_hold(await check_model(example["AcmeModel"], live=True, transport=server))
    assert all(f"| `{rule}` |" in page for rule in RULES)
