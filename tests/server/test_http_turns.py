import asyncio
import base64
import json
from urllib.parse import quote

import pytest
from http_kit import SSE, all_events, bearer, events, refusal, say, start, waiting
from support.kit import next_event, shown, until, until_status

from perdure import FinalEvent, Memory, TextDelta, TurnResult, TurnStarted
from perdure.server import create_app, serving, streams


async def test_a_turn_answers_with_its_result_and_the_session_goes_on(http):
    result = TurnResult.model_validate_json((await say(http, "hello")).text)
    assert (result.output, result.status, result.usage.total_tokens) == ("echo hello", "completed", 5)
    assert (await say(http, "count", session_id=result.session_id)).json()["output"] == "2"
    assert "It is Monday" in (await say(http, "system", dynamic_context="It is Monday")).json()["output"]
    assert [agent["name"] for agent in (await http.get("/agents")).json()] == ["other", "shop"]


async def test_a_stream_and_a_later_look_give_the_same_events_from_any_cursor(http):
    response = await say(http, "whoami", SSE)
    live = [event async for event in events(response)]
    assert isinstance(live[0], TurnStarted) and live[-1].status == "completed"
    assert response.headers["perdure-turn-id"] == live[0].turn_id
    url = response.headers["content-location"]
    assert shown(await all_events(http, url)) == shown(live) == [live[-1].answer]
    for place, event in enumerate(live):
        rest = await all_events(http, f"{url}&after=0", headers={"Last-Event-ID": event.cursor})
        assert shown([*live[: place + 1], *rest]) == shown(live)


async def test_respond_async_answers_before_the_turn_ends(http, effects):
    accepted = await start(http, "hold gate")
    refusal(await say(http, "hi", session_id=accepted["session_id"], if_busy="reject"), 409)
    effects.open("gate")
    assert (await all_events(http, accepted["stream_url"]))[-1].answer == "one two"


async def test_an_idempotency_key_gives_one_turn_for_each_owner(http):
    key = {"Idempotency-Key": "order/7"}
    first, *again = [r.json() for r in await asyncio.gather(*(say(http, "count", key) for _ in range(3)))]
    assert again == [first, first] and first["output"] == "1"
    assert (await say(http, "hello", key | bearer("bob"))).json()["output"] == "echo hello"
    assert (await http.post("/agents/other/turns", json={"message": "hi"}, headers=key)).status_code == 200
    assert len((await http.get("/sessions?agent=shop")).json()["items"]) == 1


async def test_a_failed_turn_has_a_status_for_its_cause_and_names_its_session(http):
    assert "max_tool_calls" in refusal(await say(http, "loop"), 504)
    failed = await say(http, "fail")
    assert "refused the key" in refusal(failed, 502)
    error = failed.json()["error"]
    assert error["type"] == "ModelAuthError"
    resumed = await http.post(f"/sessions/{error['session_id']}/resume", headers=SSE)
    final = [event async for event in events(resumed)][-1]
    assert (final.status, final.turn_id) == ("failed", error["turn_id"])


async def test_attachments_come_in_either_base64_alphabet(http):
    data = b"\xfb\xff\xfe\x00"
    forms = [base64.b64encode(data), base64.urlsafe_b64encode(data).rstrip(b"="), base64.encodebytes(data)]
    uploads = [{"data": form.decode(), "media_type": "image/png"} for form in forms]
    result = (await say(http, "files", attachments=uploads)).json()
    assert result["output"].split() == ["image/png:fbfffe00"] * 3
    step = (await http.get(f"/sessions/{result['session_id']}")).json()["steps"][0]
    assert (await say(http, "files", attachments=step["attachments"])).json()["output"] == result["output"]


async def test_text_that_looks_like_framing_stays_text(http):
    text = 'a\n\nevent: error\r\ndata: {"x": 1}\n\nid: 9\u2028\u2029\x85\x00 é'
    seen = [event async for event in events(await say(http, text, SSE, session_id="é: x"))]
    assert shown(seen) == [f"echo {text}"]


async def test_a_reload_in_mid_stream_loses_and_doubles_nothing(http, effects):
    async with http.stream("POST", "/agents/shop/turns", json={"message": "hold gate"}, headers=SSE) as first:
        await next_event(events(first), TextDelta)
    detail = (await http.get(f"/sessions/{first.headers['perdure-session-id']}")).json()
    assert (detail["status"], [step["type"] for step in detail["steps"]]) == ("running", ["task"])
    effects.open("gate")
    seen = []
    async with http.stream("GET", detail["events_url"], params={"after": detail["cursor"]}) as second:
        async for event in events(second):
            seen.append(event)
            if isinstance(event, FinalEvent):
                break
    assert shown(seen) == ["one two"]


async def test_a_dropped_wait_frees_the_server_and_leaves_the_turn_running(stack, connect, effects):
    app = create_app(stack)
    async with serving(app, port=0) as url:
        request = asyncio.create_task(say(await connect(url), "hold gate", session_id="s"))
        await until(lambda: app.state.perdure._waits)
        request.cancel()
        await until(lambda: not app.state.perdure._waits)
    effects.open("gate")
    await until_status(stack.session("shop", "s"), "idle")
    assert (await stack.session("shop", "s").memory()).steps[-1].answer == "one two"


async def test_a_quiet_stream_gets_pings_and_ends_with_its_session(http, monkeypatch):
    monkeypatch.setattr(streams, "PING_SECONDS", 0.01)
    await say(http, "hi", session_id="s")
    async with http.stream("GET", "/sessions/s/events") as response:
        pings = 0
        async for line in response.aiter_lines():
            pings += line == ": ping"
            if line == ": ping" and pings == 3:
                assert (await http.delete("/sessions/s")).status_code == 204
    refusal(await http.get("/sessions/s"), 404)


async def test_a_session_is_interrupted_resumed_and_steered(http, effects):
    accepted = await start(http, "hold gate", session_id="s")
    async with http.stream("GET", accepted["stream_url"]) as response:
        stream = events(response)
        await next_event(stream, TextDelta)
        assert (await http.post("/sessions/s/interrupt")).json() == {"interrupted": True}
        assert (await next_event(stream, FinalEvent)).status == "interrupted"
    assert (await http.post("/sessions/s/interrupt")).json() == {"interrupted": False}
    effects.open("gate")
    assert (await http.post("/sessions/s/resume")).json() == accepted
    assert (await all_events(http, accepted["stream_url"]))[-1].answer == "one two"
    refusal(await http.post("/sessions/s/resume"), 409)

    accepted = await start(http, "refund 7", session_id="s")
    (request,) = await waiting(http)
    steered = (await http.post("/sessions/s/steer", json={"message": "never mind"})).json()
    await http.post(f"/approvals/{request['id']}", json={"decision": "deny"})
    final = (await all_events(http, steered["stream_url"]))[-1]
    assert (final.answer, final.turn_id) == ("echo never mind", accepted["turn_id"])


async def test_approvals_are_listed_edited_denied_and_settled_once(http, effects):
    accepted = await start(http, "refund 7 8", session_id="s")
    seven, eight = sorted(await waiting(http, 2), key=lambda request: request["arguments"]["order"])
    assert len((await http.get("/sessions/s")).json()["approvals"]) == 2
    page = (await http.get("/approvals?limit=1")).json()
    last = (await http.get("/approvals", params={"after": page["next"]})).json()
    assert {page["items"][0]["id"], last["items"][0]["id"]} == {seven["id"], eight["id"]}

    url, edit = f"/approvals/{seven['id']}", {"decision": "approve", "arguments": {"order": 70}}
    assert "order" in refusal(await http.post(url, json={**edit, "arguments": {"order": "x"}}), 400)
    assert "go with approve" in refusal(await http.post(url, json={**edit, "decision": "deny"}), 400)
    assert (await http.post(url, json=edit)).json()["decided_by"]["user_id"] == "ann"
    assert "already settled" in refusal(await http.post(url, json=edit), 409)
    await http.post(f"/approvals/{eight['id']}", json={"decision": "deny", "reason": "Too late."})
    assert "Too late." in (await all_events(http, accepted["stream_url"]))[-1].answer
    assert effects.lines() == ["refund 70"]
    assert (await http.get(url)).json()["status"] == "approved"


async def test_forks_are_listed_in_pages_and_link_to_the_temporal_ui(stack, connect, monkeypatch):
    monkeypatch.setenv("PERDURE_TEMPORAL_UI", "http://localhost:8233/")
    async with serving(create_app(stack), port=0) as url:
        http = await connect(url)
        await say(http, "one", session_id="s")
        await say(http, "two", session_id="s")
        whole = await http.post("/sessions/s/fork")
        await http.post("/sessions/s/fork", json={"at": 2, "id": "a b"})
        refusal(await http.post("/sessions/s/fork", json={"id": "a b"}), 409)
        assert len((await http.get(whole.headers["location"])).json()["steps"]) == 4
        page = (await http.get("/sessions?limit=2")).json()
        assert [item["id"] for item in page["items"]] == ["a b", whole.json()["id"]]
        assert (await http.get("/sessions", params={"after": page["next"]})).json()["next"] is None
        detail = (await http.get(page["items"][0]["url"])).json()
    steps = Memory.load_json(json.dumps({"version": 1, "steps": detail["steps"]})).steps
    assert steps == (await stack.session("shop", "s").memory()).steps[:2]
    workflows = f"http://localhost:8233/namespaces/{stack.temporal.namespace}/workflows"
    assert detail["workflow_url"] == f"{workflows}/perdure%3Aa%2520b"


IDS = ["a/b", "/", "a//events", "x/sessions/y", "a%2Fb", "-", " a?b#c&id=d ", "日本語😀", ".", ".."]


async def test_every_session_id_can_be_addressed(http):
    for session_id in IDS:
        accepted = await start(http, session_id, {"Idempotency-Key": "t/1&x"}, session_id=session_id)
        assert (await all_events(http, accepted["stream_url"]))[-1].answer == f"echo {session_id}"
        assert (await http.get("/sessions/-", params={"id": session_id})).json()["id"] == session_id
        segment = quote(session_id, safe="").replace(".", "%2E")
        assert (await http.get(f"/sessions/{segment}")).json()["id"] == session_id
        assert (await http.post(f"/sessions/{segment}/interrupt")).status_code == 200
    for item in (await http.get("/sessions")).json()["items"]:
        assert (await http.delete(item["url"])).status_code == 204
    assert (await http.get("/sessions")).json()["items"] == []


BAD_BODIES = {
    b"": "JSON object",
    b'{"message": ': "EOF",
    b'["hi"]': "JSON object",
    b'{"message": "\xff"}': "JSON object",
    b'{"message": "\\ud800"}': "JSON object",
    b'{"message": "hi", "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}": "recursion limit",
    b'{"message": "hi", "x": 1e999}': "",
    b"{}": "message",
    b'{"message": 7}': "message",
    b'{"message": " "}': "empty",
    b'{"message": "hi", "sesion_id": "s"}': "sesion_id",
    b'{"message": "hi", "budget": {"max_steps": 999}}': "budget",
    b'{"message": "hi", "session_id": "a\\u0000"}': "control character",
    b'{"message": "hi", "session_id": ""}': "session id",
    b'{"message": "hi", "attachments": [{"data": "!", "media_type": "image/png"}]}': "base64",
    b'{"message": "hi", "attachments": [{"data": "", "media_type": "text/html"}]}': "text/html",
}


async def test_bad_input_is_refused_in_one_format_that_names_the_cause(http):
    for body, cause in BAD_BODIES.items():
        assert cause in refusal(await http.post("/agents/shop/turns", content=body), 400), body[:80]
    assert "Idempotency-Key" in refusal(await say(http, "hi", {"Idempotency-Key": "k" * 300}), 400)
    assert (await http.get("/sessions")).json()["items"] == []

    await say(http, "hi", session_id="s")
    for url, status, cause in [
        ("/sessions/s/events?after=soon", 400, "cursor"),
        ("/sessions/s/events?after=9999", 400, "past the end"),
        ("/sessions/s/events?turn_id=nope", 404, "no turn"),
        ("/sessions/nope/events", 404, "no session"),
        ("/sessions/a%00", 400, "control character"),
        ("/sessions?limit=0", 400, "limit"),
        ("/sessions?after=x", 400, "next"),
        ("/approvals/nope", 404, "nope"),
        ("/nowhere", 404, "route"),
        ("/agents/shop/turns", 405, "POST"),
    ]:
        assert cause in refusal(await http.get(url), status), url
    refusal(await http.get("/sessions/s/events", headers={"Last-Event-ID": "x"}), 400)
    unknown = refusal(await http.post("/agents/shpo/turns", json={"message": "hi"}), 404)
    assert "shop" in unknown and "store" not in unknown
    other = await http.post("/agents/other/turns", json={"message": "hi", "session_id": "s"})
    assert "belongs to agent" in refusal(other, 409)


@pytest.mark.parametrize(("name", "status"), [("ann", b"413"), ("nobody", b"401")])
async def test_a_huge_body_is_refused_before_it_is_sent(http, name, status):
    reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    head = f"POST /agents/shop/turns HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer key-{name}\r\n"
    writer.write(f"{head}Content-Length: {200 << 20}\r\n\r\n".encode())
    answer = await reader.readuntil(b"}}")
    writer.close()
    assert answer.split()[1] == status and b'{"error":' in answer


async def test_a_message_of_32_mb_is_taken_and_a_larger_one_is_not(http):
    assert "32 MB" in refusal(await say(http, "x" * ((32 << 20) + 1)), 413)
    await start(http, "é" * (16 << 20))

    async def endless():
        for _ in range(100):
            yield b" " * (1 << 20)

    assert "32 MB" in refusal(await http.post("/agents/shop/turns", content=endless()), 413)
