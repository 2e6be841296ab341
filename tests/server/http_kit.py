"""Helpers that the server's tests share."""

import json

from pydantic import TypeAdapter
from support.kit import until

from perdure import Event, Principal

SSE = {"Accept": "text/event-stream"}
LATER = {"Prefer": "respond-async"}
KEYS = {
    "key-ann": Principal("acme", "ann", ["support"]),
    "key-bob": Principal("acme", "bob"),
    "key-fay": Principal("acme", "fay", ["finance"]),
    "key-twin": Principal("rival", "ann", ["support", "finance"]),
}
EVENT = TypeAdapter(Event)


def bearer(name):
    return {"Authorization": f"Bearer key-{name}"}


async def frames(response):
    """The fields of each server-sent event that has data."""
    assert response.status_code == 200, await response.aread()
    assert response.headers["content-type"].startswith("text/event-stream")
    fields = {}
    async for line in response.aiter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        else:
            if "data" in fields:
                yield {**fields, "data": json.loads(fields["data"])}
            fields = {}


async def events(response):
    async for frame in frames(response):
        event = EVENT.validate_json(json.dumps(frame["data"]))
        assert frame["id"] == event.cursor
        yield event


async def all_events(http, url, **options):
    return [event async for event in events(await http.get(url, **options))]


async def say(http, message, headers=None, **fields):
    return await http.post("/agents/shop/turns", json={"message": message, **fields}, headers=headers)


async def start(http, message, headers=None, **fields):
    response = await say(http, message, {**LATER, **(headers or {})}, **fields)
    assert response.status_code == 202, response.text
    return response.json()


async def waiting(http, count=1, **options):
    async def found():
        items = (await http.get("/approvals", **options)).json()["items"]
        return len(items) >= count and items

    return await until(found)


def refusal(response, status):
    """The message of an error, which must have the one format."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"].startswith("application/json")
    (error,) = response.json().values()
    assert error.keys() == {"type", "message", "session_id", "turn_id"}
    assert "Traceback" not in error["message"]
    return error["message"]
