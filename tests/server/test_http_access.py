import asyncio
import json
import logging
import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI
from http_kit import KEYS, all_events, bearer, refusal, say, start, waiting
from litestar import Litestar, Request, get
from litestar.di import NamedDependency
from litestar.exceptions import PermissionDeniedException
from litestar.middleware import AbstractAuthenticationMiddleware, AuthenticationResult, DefineMiddleware
from litestar.params import FromPath
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.routing import Mount

from perdure import Client, ConfigurationError, Principal
from perdure.server import PerdureController, PerdurePlugin, create_app, serving

# What each route that takes a body is sent. A new one fails the walk until it is listed.
BODIES = {
    "turns": {"message": "count", "session_id": "private"},
    "steer": {"message": "hi"},
    "fork": {},
    "{approval_id}": {"decision": "approve"},
    "ag-ui": {
        "threadId": "private",
        "runId": "r",
        "messages": [{"id": "m", "role": "user", "content": "hi"}],
    },
    "a2a": {
        "jsonrpc": "2.0",
        "method": "SendMessage",
        "params": {"message": {"messageId": "a", "contextId": "private", "parts": [{"text": "hi"}]}},
    },
}


async def test_on_every_route_a_stranger_is_refused_and_another_owner_finds_nothing(http, effects):
    await start(http, "refund 31337", session_id="private")
    (approval,) = await waiting(http)
    before = (await http.get("/sessions/private")).json()
    paths = (await http.get("/openapi.json")).json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
    assert len(routes) == 16

    async def visit(method, path, headers):
        url = path.format(agent="shop", session_id="private", approval_id=approval["id"])
        body = BODIES[path.rpartition("/")[2]] if "requestBody" in paths[path][method] else None
        return await http.request(method, url, json=body, headers=headers)

    # The agents' routes come last, since they give the visitor a session of the same id.
    for method, path in sorted(routes, key=lambda route: "{agent}" in route[1]):
        for credentials in ("", "Bearer", "Bearer key-an", "Bearer key-ann2", "Basic key-ann"):
            response = await visit(method, path, {"Authorization": credentials})
            refusal(response, 401)
            assert response.headers["www-authenticate"] == "Bearer"
        for name in ("bob", "fay", "twin"):
            response = await visit(method, path, bearer(name))
            assert response.status_code == (404 if "_id}" in path else 200), (method, path, response.text)
            assert "31337" not in response.text
    assert (await http.get("/sessions/private")).json() == before and not effects.lines()


async def test_a_roles_holder_decides_a_call_and_sees_nothing_else_of_its_session(http):
    await start(http, "wire", session_id="s")
    (request,) = await waiting(http, headers=bearer("fay"))
    refusal(await http.get("/sessions/s", headers=bearer("fay")), 404)
    await say(http, "hi", bearer("fay"), session_id="s")
    assert (await http.get("/sessions/s", headers=bearer("fay"))).json()["approvals"] == []
    url, decision = f"/approvals/{request['id']}", {"decision": "approve"}
    assert "finance" in refusal(await http.post(url, json=decision), 403)
    refusal(await http.post(url, json=decision, headers=bearer("twin")), 404)
    assert (await http.post(url, json=decision, headers=bearer("fay"))).json()["status"] == "approved"


async def whoami(http, headers=None):
    response = await say(http, "whoami", headers)
    assert response.status_code == 200, response.text
    return json.loads(response.json()["output"])


async def test_tools_get_the_principal_and_no_credential_is_kept(http, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "perdure")
    secrets = {"Cookie": "id=secret-1", "X-Api-Key": "secret-2", "Referer": "/?token=secret-3"}
    who = await whoami(http, {**secrets, "X-Request-Id": "request-77"})
    assert (who["tenant"], who["user"], who["roles"]) == ("acme", "ann", ["support"])
    assert who["request"]["headers"].keys() == {"user-agent", "x-request-id"}
    kept = b"".join(file.read_bytes() for file in tmp_path.glob("store.db*")) + caplog.text.encode()
    assert b"request-77" in kept and b"secret-" not in kept and b"key-ann" not in kept


def mounted(client, **options):
    app = FastAPI()
    app.mount("/api", create_app(client, **options))
    return app


class UnderApi(PerdureController):
    path = "/api"


def plugged(client, **options):
    return Litestar([UnderApi], plugins=[PerdurePlugin(client, **options)], logging_config=None)


def in_process(app, prefix="", peer="127.0.0.1"):
    """No socket is opened. The peer is only what the app is told."""
    transport = httpx.ASGITransport(app, client=(peer, 1234))
    return httpx.AsyncClient(transport=transport, base_url=f"http://localhost:8000{prefix}")


@pytest.mark.parametrize(("make", "prefix"), [(create_app, ""), (mounted, "/api"), (plugged, "/api")])
async def test_without_authentication_only_this_machine_is_served(client, make, prefix):
    app = make(client)
    local, remote = in_process(app, prefix), in_process(app, prefix, peer="192.0.2.1")
    for path in ("/sessions", "/health", *["/openapi.json"] * (make is not plugged)):
        for headers in ({}, {"Host": "[::1]:80"}, {"Origin": "http://localhost:8000"}):
            assert (await local.get(path, headers=headers)).status_code == 200
        assert "another machine" in refusal(await remote.get(path), 403)
        for name, value, cause in [
            ("Host", "localhost.example", "Host"),
            ("Host", "127.0.0.1.example:8000", "Host"),
            ("Origin", "https://site.example", "Origin"),
            ("Origin", "http://localhost:3000", "Origin"),
            ("Origin", "null", "Origin"),
            ("X-Forwarded-For", "192.0.2.1", "proxy"),
        ]:
            assert cause in refusal(await local.get(path, headers={name: value}), 403)


async def test_with_keys_anyone_may_check_health_and_a_key_works_from_anywhere(client):
    remote = in_process(create_app(client, api_keys=KEYS), peer="192.0.2.1")
    assert (await remote.get("/health")).json() == {"status": "ok"}
    assert (await remote.get("/sessions", headers={**bearer("ann"), "Host": "a.example"})).status_code == 200


async def test_serving_beyond_loopback_needs_authentication(client):
    with pytest.raises(ConfigurationError, match="PERDURE_API_KEYS"):
        async with serving(create_app(client), "192.0.2.1", 0):
            pass


@pytest.mark.parametrize(
    "text",
    ['{"secret": ', '["secret"]', "{}", '{"secret": {"user": "a"}}', '{"secret": 1}', '{"secret ": {}}'],
)
def test_wrong_keys_stop_the_start_and_are_not_quoted(monkeypatch, text):
    monkeypatch.setenv("PERDURE_API_KEYS", text)
    with pytest.raises(ConfigurationError, match="PERDURE_API_KEYS") as raised:
        create_app()
    assert "secret" not in str(raised.value)


async def test_a_mounted_app_connects_by_itself_and_keeps_its_prefix(stack, env, host, monkeypatch):
    for name in ("TEMPORAL_ADDRESS", "TEMPORAL_NAMESPACE", "PERDURE_STORE"):
        monkeypatch.setenv(name, env[name])

    async def authenticate(request):
        return Principal("acme", name) if (name := request.cookies.get("user")) else None

    outer, inner = FastAPI(), create_app(authenticate=authenticate)
    outer.mount("/v1/my agents", inner)
    root = await host(outer)
    http = httpx.AsyncClient(base_url=f"{root.base_url}/v1/my agents", cookies={"user": "ann"}, timeout=90)
    refusal(await root.get("/v1/my agents/sessions"), 401)
    root.cookies = http.cookies
    async with http:
        assert (await whoami(http))["request"]["path"] == "/v1/my agents/agents/shop/turns"
        accepted = await start(http, "hi", session_id="a/b")
        assert (await all_events(root, accepted["stream_url"]))[-1].answer == "echo hi"
        assert (await root.get((await http.get("/sessions/a%2Fb")).json()["url"])).json()["id"] == "a/b"
        assert (await http.get("/openapi.json")).json()["servers"] == [{"url": "/v1/my%20agents"}]
        card = (await http.get("/agents/shop/.well-known/agent-card.json")).json()
        assert card["supportedInterfaces"][0]["url"] == f"{http.base_url}agents/shop/a2a"
        forged = {"Sec-Fetch-Site": "cross-site", "Content-Type": "text/plain"}
        assert "another site" in refusal(await say(http, "hi", forged), 403)
    await inner.state.perdure.close()


async def test_starlettes_user_is_the_principal_and_its_guest_is_refused(stack):
    class Backend(AuthenticationBackend):
        async def authenticate(self, connection):
            if name := connection.headers.get("x-user"):
                return AuthCredentials(["read"]), SimpleUser(name)
            return None

    middleware = [Middleware(AuthenticationMiddleware, backend=Backend())]
    http = in_process(Starlette(routes=[Mount("/api", create_app(stack))], middleware=middleware), "/api")
    who = await whoami(http, {"X-User": "ann"})
    assert (who["user"], who["scopes"]) == ("ann", ["read"])
    refusal(await http.get("/sessions"), 401)


async def test_in_litestar_the_hosts_user_guards_and_injection_all_apply(stack, host):
    class Login(AbstractAuthenticationMiddleware):
        async def authenticate_request(self, connection):
            name = connection.headers.get("x-user")
            return AuthenticationResult(name and SimpleNamespace(id=name, tenant_id=7, roles={"staff"}), None)

    def not_eve(connection, _):
        if connection.headers.get("x-user") == "eve":
            raise PermissionDeniedException("Not you.")

    class Guarded(UnderApi):
        guards = (not_eve,)

    @get("/mine/sessions/{rest:path}")
    async def mine(
        perdure_client: NamedDependency[Client],
        perdure_principal: NamedDependency[Principal],
        rest: FromPath[str],
    ) -> list[str]:
        return [rest, *(info.id for info in await perdure_client.sessions(principal=perdure_principal))]

    login = DefineMiddleware(Login, exclude="/api/approvals")
    app = Litestar([Guarded, mine], plugins=[PerdurePlugin(stack)], middleware=[login], logging_config=None)
    root = await host(app)
    ann, body = {"X-User": "ann"}, {"message": "whoami", "session_id": "a/b"}
    who = json.loads((await root.post("/api/agents/shop/turns", json=body, headers=ann)).json()["output"])
    assert (who["tenant"], who["user"], who["roles"]) == ("7", "ann", ["staff"])
    assert (await root.get("/api/sessions/a%2Fb", headers=ann)).json()["url"] == "/api/sessions/-?id=a%2Fb"
    assert (await root.get("/mine/sessions/x%2Fy", headers=ann)).json() == ["/x/y", "a/b"]
    assert refusal(await root.get("/api/sessions", headers={"X-User": "eve"}), 403) == "Not you."
    refusal(await root.get("/api/sessions"), 401)
    refusal(await root.get("/api/approvals", headers=ann), 401)
    assert (await root.get("/mine/sessions/x")).status_code == 401
    assert "/api/agents/{agent}/turns" in (await root.get("/schema/openapi.json")).json()["paths"]


async def test_a_fault_in_the_server_is_logged_and_not_shown(client, caplog):
    def authenticate(request: Request):
        raise RuntimeError("inner detail")

    response = await in_process(create_app(client, authenticate=authenticate)).get("/sessions")
    assert "inner detail" not in refusal(response, 500) and "inner detail" in caplog.text


async def test_with_temporal_away_the_app_starts_and_answers_503_until_it_is_back(monkeypatch, env):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TEMPORAL_ADDRESS", address := f"127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("PERDURE_STORE", env["PERDURE_STORE"])
        http = in_process(app := create_app())
        health, turn = await asyncio.gather(http.get("/health"), say(http, "hi"))
    assert address not in refusal(health, 503)
    assert "Cannot reach Temporal" in refusal(turn, 503)
    monkeypatch.setenv("TEMPORAL_ADDRESS", env["TEMPORAL_ADDRESS"])
    assert (await http.get("/sessions")).status_code == 200
    await app.state.perdure.close()


def test_importing_perdure_or_its_command_loads_no_server():
    code = "import sys, perdure, perdure.cli; print({'litestar', 'uvicorn', 'ag_ui', 'a2a'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    "keys", [{"": Principal()}, {None: Principal()}, {"s3cret\n": Principal()}, {"s3cret": "ann"}]
)
def test_keys_given_in_code_are_checked_at_the_start(keys):
    with pytest.raises(ConfigurationError, match="1 of api_keys") as refused:
        create_app(api_keys=keys)
    assert "s3cret" not in str(refused.value)
