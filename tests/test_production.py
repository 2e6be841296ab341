"""What workers need in production: traces, metrics, privacy, retention and users' own Temporal set-up."""

import dataclasses
import json
import zlib
from collections import Counter

import pytest
from opentelemetry.sdk.trace import TracerProvider
from support.agents import script
from support.kit import call, history_of, until
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.client import Client as TemporalClient
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.plugin import SimplePlugin
from temporalio.runtime import MetricBuffer, Runtime, TelemetryConfig
from temporalio.worker import (
    ActivityInboundInterceptor,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from perdure import (
    Agent,
    ChatMessage,
    Client,
    ModelAuthError,
    ModelServerError,
    RetryPolicy,
    ToolContext,
    Usage,
    Worker,
    tool,
)
from perdure.testing import ScriptedModel


@tool(retry=RetryPolicy(base_delay=0))
def lookup(ctx: ToolContext, name: str):
    if ctx.attempt == 1:
        raise ValueError("secret trouble")
    return "secret result"


def secretive():
    reply = ChatMessage(
        "assistant", "secret thought", [call("lookup", name="secret name")], usage=Usage(7, 3)
    )
    steps = [ModelServerError("secret outage"), reply, "secret answer", ModelAuthError("secret refusal")]
    return Agent(model=ScriptedModel(steps), tools=[lookup], retry=RetryPolicy(base_delay=0))


async def converse(client):
    session = client.session("agent")
    await session.run("secret question")
    with pytest.raises(ModelAuthError):
        await session.run("secret follow-up")

    async def all_recorded():
        history = await history_of(client.temporal, session.workflow_id)
        return any(event.HasField("activity_task_failed_event_attributes") for event in history) and history

    return b"".join(event.SerializeToString() for event in await until(all_recorded))


def like(temporal, **options):
    return TemporalClient.connect(
        temporal.service_client.config.target_host, namespace=temporal.namespace, **options
    )


@pytest.mark.parametrize("previews", [True, False])
async def test_history_shows_previews_unless_they_are_off(serve, previews):
    history = await converse(await serve(secretive(), previews=previews))
    for text in ("thought", "name", "result", "answer", "refusal"):
        assert (f"secret {text}".encode() in history) == previews
    assert previews or b"secret" not in history


async def test_a_users_own_codec_interceptor_and_plugin_apply(temporal, store_url):
    class Squeeze(PayloadCodec):
        async def encode(self, payloads):
            return [
                Payload(metadata={"encoding": b"zip"}, data=zlib.compress(p.SerializeToString())[::-1])
                for p in payloads
            ]

        async def decode(self, payloads):
            return [Payload.FromString(zlib.decompress(payload.data[::-1])) for payload in payloads]

    seen = Counter()

    def counting(label):
        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                seen[label] += 1
                return await super().execute_activity(input)

        return type(
            "Counting", (Interceptor,), {"intercept_activity": lambda _, following: Inbound(following)}
        )()

    own = await like(
        temporal, data_converter=dataclasses.replace(DataConverter.default, payload_codec=Squeeze())
    )
    options = {
        "interceptors": [counting("own")],
        "plugins": [SimplePlugin("mine", interceptors=[counting("plugin")])],
    }
    async with (
        Worker(secretive(), temporal=own, store=store_url, **options),
        await Client.connect(own, store=store_url) as client,
    ):
        assert b"secret answer" not in await converse(client)
    assert seen["own"] == seen["plugin"] >= 6


async def test_metrics_count_turns_steps_tokens_and_tool_outcomes(temporal, store_url):
    buffer, totals = MetricBuffer(100_000), Counter()
    own = await like(temporal, runtime=Runtime(telemetry=TelemetryConfig(metrics=buffer)))
    async with (
        Worker(secretive(), temporal=own, store=store_url),
        await Client.connect(own, store=store_url) as client,
    ):
        await converse(client)
    for update in buffer.retrieve_updates():
        label = next(
            (update.attributes[key] for key in ("status", "outcome", "kind") if key in update.attributes), ""
        )
        totals[update.metric.name, label] += 1 if "duration" in update.metric.name else update.value
    assert {key: total for key, total in totals.items() if key[0].startswith("perdure")} == {
        ("perdure_turns", "completed"): 1,
        ("perdure_turns", "failed"): 1,
        ("perdure_turn_duration", "completed"): 1,
        ("perdure_turn_duration", "failed"): 1,
        ("perdure_steps", ""): 2,
        ("perdure_model_calls", "ok"): 2,
        ("perdure_model_calls", "ModelServerError"): 1,
        ("perdure_model_calls", "ModelAuthError"): 1,
        ("perdure_model_duration", ""): 4,
        ("perdure_tokens", "input"): 7,
        ("perdure_tokens", "output"): 3,
        ("perdure_tool_calls", "ok"): 1,
        ("perdure_tool_duration", ""): 2,
    }


async def test_a_restart_in_mid_turn_leaves_one_trace_with_no_span_twice_and_no_content(
    client, spawn, effects
):
    worker, session = await spawn("support.traced:shop"), client.session("shop")
    helper = [["helper", {"task": script("secret help")}]]
    with TracerProvider().get_tracer("host").start_as_current_span("request") as request:
        await session.send(
            script([["act", {"label": "secret"}]], [["safe", {"gate": "go"}]], helper, "secret answer")
        )
    await until(lambda: len(effects.lines()) == 2)
    worker.kill()
    worker.wait()
    effects.open("go")
    await spawn("support.traced:shop")
    file = effects.folder / "spans"
    await until(lambda: "invoke_agent shop" in file.read_text())
    spans = [json.loads(line) for line in file.read_text().splitlines()]
    caller = request.get_span_context()
    names = {span["context"]["span_id"]: span["name"] for span in spans} | {
        f"0x{caller.span_id:016x}": "request"
    }
    assert len(names) == len(spans) + 1 and "secret" not in file.read_text()
    assert {span["context"]["trace_id"] for span in spans} == {f"0x{caller.trace_id:032x}"}
    assert Counter((names[span["parent_id"]], span["name"]) for span in spans) == {
        ("request", "invoke_agent shop"): 1,
        ("invoke_agent shop", "chat ScriptedModel"): 4,
        ("invoke_agent shop", "execute_tool act"): 1,
        ("invoke_agent shop", "execute_tool safe"): 1,
        ("invoke_agent shop", "invoke_agent helper"): 1,
        ("invoke_agent helper", "chat ScriptedModel"): 1,
    }


async def test_retention_deletes_sessions_at_rest_and_spares_one_that_waits(serve):
    wait = tool(lambda: None, name="wait", needs_approval=True)
    model = ScriptedModel(lambda messages: call("wait") if messages[-1].content == "Wait." else "Done.")
    client = await serve(Agent(model=model, tools=[wait]), retention_days=1 / 86400)
    await client.session("agent", "waiting").send("Wait.")
    await until(client.approvals)
    await client.session("agent", "old").send("Hi.")

    async def purged():
        return [row[0] for row in await client._link.store.db.all("SELECT id FROM sessions")] == ["waiting"]

    await until(purged)


async def test_a_run_that_cannot_go_on_is_replaced_by_one_that_carries_on_from_the_store(serve, caplog):
    ran, runs = [], []

    class Outbound(WorkflowOutboundInterceptor):
        def start_activity(self, input):
            runs.append(workflow.info().run_id)
            if runs[-1] == runs[0] and len(ran) == 3 and workflow.info().get_current_history_length() > 35:
                raise RuntimeError("This fails every workflow task of the first run.")
            return super().start_activity(input)

    class Inbound(WorkflowInboundInterceptor):
        def init(self, outbound):
            super().init(Outbound(outbound))

    breaking = type("Breaking", (Interceptor,), {"workflow_interceptor_class": lambda *_: Inbound})()
    model = ScriptedModel([*(call("work", n=n) for n in range(3)), "Done."])
    client = await serve(
        Agent(model=model, tools=[tool(lambda n: ran.append(n), name="work")]), interceptors=[breaking]
    )
    assert (await client.session("agent").run("Go.")).output == "Done."
    assert ran == [0, 1, 2] and "Starting it afresh" in caplog.text
