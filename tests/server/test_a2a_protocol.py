"""The official A2A client against the server."""

import sys
import uuid

import pytest
from a2a import types as a2a
from a2a.client import ClientConfig, create_client
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from google.protobuf.json_format import MessageToDict, ParseDict
from http_kit import KEYS, bearer, refusal

State = a2a.TaskState


@pytest.fixture
def peer(http, connect):
    async def make(name="ann", agent="shop", **options):
        config = ClientConfig(httpx_client=await connect("", headers=bearer(name)), **options)
        return await create_client(f"{http.base_url}/agents/{agent}", config)

    return make


def message(*parts, **fields):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    body = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": parts, **fields}
    return ParseDict({"message": body}, a2a.SendMessageRequest())


async def folding(updates):
    """The task after each update, folded by the SDK's own rules."""
    async for update in updates:
        if update.HasField("task"):
            task = update.task
        elif update.HasField("artifact_update"):
            append_artifact_to_task(task, update.artifact_update)
        else:
            task.status.CopyFrom(update.status_update.status)
        yield task


async def last(tasks):
    return [task async for task in tasks][-1]


async def ask(client, *parts, **fields):
    return await last(folding(client.send_message(message(*parts, **fields))))


def text_of(task):
    return "".join(part.text for artifact in task.artifacts for part in artifact.parts)


async def showing(tasks, text):
    async for task in tasks:
        if text_of(task) == text:
            return task
    raise AssertionError(f"The task never showed {text!r}.")


@pytest.mark.parametrize("streaming", [True, False])
async def test_the_official_client_holds_a_conversation(peer, streaming):
    client = await peer(streaming=streaming)
    first = await ask(client, "hello", messageId="m1")
    assert (first.status.state, text_of(first)) == (State.TASK_STATE_COMPLETED, "echo hello")
    assert (await ask(client, "hello", messageId="m1")).id == first.id
    assert text_of(await ask(client, "count", contextId=first.context_id)) == "2"
    assert text_of(await client.get_task(a2a.GetTaskRequest(id=first.id))) == "echo hello"
    assert (
        text_of(await ask(client, "files", {"raw": "+//+", "mediaType": "image/png"})) == "image/png:fbfffe"
    )
    failed = await ask(client, "fail")
    assert failed.status.state == State.TASK_STATE_FAILED
    assert "refused the key" in failed.status.message.parts[0].text


async def test_retracted_text_leaves_the_artifact(peer, effects):
    tasks = folding((await peer()).send_message(message("flaky gate")))
    await showing(tasks, "wrong words")
    effects.open("gate")
    assert text_of(await last(tasks)) == "echo flaky gate"


async def test_cancel_interrupts_its_own_turn_and_no_other(peer, stack, http, effects):
    client = await peer()
    done = await ask(client, "hello", contextId="s")
    tasks = folding(client.send_message(message("hold gate", contextId="s")))
    task = await showing(tasks, "one ")
    with pytest.raises(errors.TaskNotCancelableError):
        await client.cancel_task(a2a.CancelTaskRequest(id=done.id))
    watching = folding(client.subscribe(a2a.SubscribeToTaskRequest(id=task.id)))
    await showing(watching, "one ")

    cancelled = await client.cancel_task(a2a.CancelTaskRequest(id=task.id))
    for view in (cancelled, await last(tasks), await last(watching)):
        assert (view.status.state, text_of(view)) == (State.TASK_STATE_CANCELED, "one ")
    session = stack.session("shop", "s", principal=KEYS["key-ann"])
    assert await session.status() == "interrupted"

    effects.open("gate")
    await (await session.resume()).result()
    resumed = await client.get_task(a2a.GetTaskRequest(id=task.id))
    assert (resumed.status.state, text_of(resumed)) == (State.TASK_STATE_COMPLETED, "one two")


@pytest.mark.parametrize("streaming", [True, False])
async def test_an_approval_is_input_that_the_task_requires(peer, effects, streaming):
    client = await peer(streaming=streaming)
    task = await ask(client, "refund 7")
    assert task.status.state == State.TASK_STATE_INPUT_REQUIRED
    request = MessageToDict(task.status.message.parts[1].data)
    with pytest.raises(errors.InvalidParamsError, match="data parts"):
        await ask(client, "yes", taskId=task.id)
    decision = {"id": request["id"], "decision": "approve", "arguments": {"order": 8}}
    task = await ask(client, {"data": decision}, taskId=task.id)
    assert task.status.state == State.TASK_STATE_COMPLETED and text_of(task).startswith("refunded 8")
    assert effects.lines() == ["refund 8"]


async def test_a_task_does_not_exist_for_other_owners_or_agents(peer):
    owner = await peer()
    task = await ask(owner, "refund 7")
    for other in (await peer("bob"), await peer("twin"), await peer(agent="other")):
        for attempt in (
            other.get_task(a2a.GetTaskRequest(id=task.id)),
            other.cancel_task(a2a.CancelTaskRequest(id=task.id)),
            last(other.subscribe(a2a.SubscribeToTaskRequest(id=task.id))),
            ask(other, "yes", taskId=task.id),
        ):
            with pytest.raises(errors.TaskNotFoundError):
                await attempt
    assert text_of(await ask(await peer("bob"), "count", contextId=task.context_id)) == "1"
    assert (await owner.get_task(a2a.GetTaskRequest(id=task.id))).status == task.status


async def test_the_card_is_valid_and_bad_calls_get_the_protocols_codes(http):
    card = ParseDict((await http.get("/agents/shop/.well-known/agent-card.json")).json(), a2a.AgentCard())
    validate_proto_required_fields(card)
    assert card.description == "Helps with orders." and "key" in card.security_schemes
    for method, params, code in [
        ("message/send", {}, -32601),
        ("SendMessage", {}, -32602),
        ("SendMessage", {"message": 7}, -32602),
        ("SendMessage", {"message": {"messageId": "m", "parts": [{"data": 10**400}]}}, -32602),
        ("SendMessage", MessageToDict(message({"url": "file.png"})), -32005),
        ("GetTask", {"id": "é"}, -32001),
        ("ListTasks", {}, -32004),
        ("GetTaskPushNotificationConfig", {}, -32003),
    ]:
        body = {"jsonrpc": "2.0", "id": 5, "method": method, "params": params}
        answer = (await http.post("/agents/shop/a2a", json=body)).json()
        assert (answer.get("id"), answer["error"].get("code")) == (5, code), answer


async def test_without_the_extra_the_routes_say_what_is_missing(http, monkeypatch):
    monkeypatch.setitem(sys.modules, "a2a", None)
    monkeypatch.delitem(sys.modules, "perdure.server.protocols.a2a_card", raising=False)
    assert "`a2a` extra" in refusal(await http.get("/agents/shop/.well-known/agent-card.json"), 501)
