import json

from ag_ui.core import Event
from http_kit import bearer, frames, refusal, waiting
from pydantic import TypeAdapter

UI_EVENT = TypeAdapter(Event)


class FrontEnd:
    """Keeps a thread's messages as AG-UI's clients do, and checks the order of events."""

    def __init__(self, http):
        self.http, self.messages = http, []

    def body(self, text=None, **fields):
        if text:
            self.messages.append({"id": f"m{len(self.messages)}", "role": "user", "content": text})
        return {"threadId": "t", "runId": "r", "messages": self.messages, **fields}

    async def events(self, text=None, **fields):
        unclosed = set()
        async with self.http.stream("POST", "/agents/shop/ag-ui", json=self.body(text, **fields)) as response:
            async for frame in frames(response):
                event = UI_EVENT.validate_python(frame["data"])
                kind, _, edge = event.type.value.rpartition("_")
                key = kind, frame["data"].get("messageId") or frame["data"].get("toolCallId")
                if edge in ("START", "CONTENT", "ARGS", "END"):
                    assert (key in unclosed) == (edge != "START"), event
                    (unclosed.remove if edge == "END" else unclosed.add)(key)
                self.apply(frame["data"])
                yield event
        assert event.type in ("RUN_FINISHED", "RUN_ERROR") and not unclosed

    def apply(self, event):
        name = event.get("messageId") or event.get("parentMessageId")
        known = next((message for message in self.messages if message["id"] == name), None)
        if event["type"] == "MESSAGES_SNAPSHOT":
            self.messages = event["messages"]
        elif event["type"].endswith("MESSAGE_START") and not known:
            self.messages.append({"id": name, "role": event["role"], "content": ""})
        elif event["type"].endswith("MESSAGE_CONTENT"):
            known["content"] += event["delta"]
        elif event["type"] == "TOOL_CALL_START":
            if not known:
                self.messages.append(known := {"id": name, "role": "assistant", "content": ""})
            function = {"name": event["toolCallName"], "arguments": ""}
            known.setdefault("toolCalls", []).append({"id": event["toolCallId"], "function": function})
        elif event["type"] == "TOOL_CALL_RESULT":
            result = {"toolCallId": event["toolCallId"], "content": event["content"]}
            self.messages.append({"id": name, "role": "tool", **result})

    async def run(self, text=None, **fields):
        return [event async for event in self.events(text, **fields)][-1]

    @property
    def texts(self):
        return [message.get("content") for message in self.messages]


def answering(finished, payload=None, status="resolved"):
    return [{"interruptId": i.id, "status": status, "payload": payload} for i in finished.outcome.interrupts]


async def reaching(events, kind="TEXT_MESSAGE_CONTENT"):
    while (await anext(events)).type != kind:
        pass
    return events


async def test_a_thread_is_a_session_with_reasoning_tools_context_and_images(http):
    ui = FrontEnd(http)
    assert json.loads((await ui.run("whoami")).result)["user"] == "ann"
    assert [m["role"] for m in ui.messages] == ["user", "reasoning", "assistant", "tool", "assistant"]
    assert (await ui.run("count")).result == "2"
    context = [{"description": "Page", "value": "Checkout"}]
    assert "Page: Checkout" in (await ui.run("system", context=context)).result
    image = {"type": "image", "source": {"type": "data", "value": "+//+", "mimeType": "image/png"}}
    assert (await ui.run([{"type": "text", "text": "files"}, image])).result == "image/png:fbfffe"
    assert (await ui.run("hi")).usage[0].total_tokens == 5
    assert (await ui.run("fail")).code == "ModelAuthError"


async def test_retracted_text_leaves_the_front_end(http, effects):
    ui = FrontEnd(http)
    await ui.run("hi")
    events = await reaching(ui.events("flaky gate"))
    assert ui.texts[-1] == "wrong words"
    effects.open("gate")
    await reaching(events, "RUN_FINISHED")
    assert ui.texts == ["hi", "echo hi", "flaky gate", "echo flaky gate"]


async def test_running_again_follows_a_dropped_turn_and_resumes_a_stopped_one(http, effects):
    ui = FrontEnd(http)
    await (await reaching(ui.events("hold gate"))).aclose()
    events = await reaching(ui.events())
    await http.post("/sessions/t/interrupt")
    assert [event async for event in events][-1].outcome.type == "cancelled"
    assert ui.texts == ["hold gate", "one "]
    effects.open("gate")
    await ui.run()
    assert ui.texts == ["hold gate", "one two"]


async def test_approvals_are_interrupts_that_the_next_run_answers(http, effects):
    ui = FrontEnd(http)
    await ui.run("refund 7 8")
    await waiting(http, 2)
    first, second = answering(await ui.run(), {"approved": True, "editedArgs": {"order": 9}})
    wrong = ui.body(resume=[{**first, "payload": {"approved": "no"}}])
    assert "approved" in refusal(await http.post("/agents/shop/ag-ui", json=wrong), 400)
    refusal(await http.post("/agents/shop/ag-ui", json=ui.body(resume=[first]), headers=bearer("bob")), 404)

    paused = await ui.run(resume=[first])
    (second,) = answering(paused, status="cancelled")
    assert (await ui.run(resume=[second])).outcome.type == "success"
    assert sorted(m["content"].splitlines()[0] for m in ui.messages if m["role"] == "tool") == [
        "The call was denied.",
        "refunded 9",
    ]
    assert ui.texts.count("Checking.") == 1 and effects.lines() == ["refund 9"]


async def test_an_approval_that_needs_a_role_is_decided_elsewhere_or_given_up(http):
    ui = FrontEnd(http)
    paused = await ui.run("wire")
    own = ui.body(resume=answering(paused, {"approved": True}))
    assert "finance" in refusal(await http.post("/agents/shop/ag-ui", json=own), 403)
    (request,) = await waiting(http)
    await http.post(f"/approvals/{request['id']}", json={"decision": "approve"}, headers=bearer("fay"))
    assert (await ui.run(resume=answering(paused))).result == "wired 5"

    paused = await ui.run("wire")
    assert (await ui.run(resume=answering(paused, status="cancelled"))).outcome.type == "cancelled"
    assert (await http.get("/approvals")).json()["items"] == []


async def test_a_wrong_run_is_refused_before_its_stream(http):
    link = [{"type": "image", "source": {"type": "url", "value": "a.png"}}]
    for body, cause in [
        ({"threadId": "t"}, "runId"),
        (FrontEnd(http).body(), "user message"),
        (FrontEnd(http).body(link), "fetches nothing"),
        (FrontEnd(http).body(resume=[{"interruptId": "x", "status": "resolved"}]), "interrupt"),
    ]:
        assert cause in refusal(await http.post("/agents/shop/ag-ui", json=body), 400)
