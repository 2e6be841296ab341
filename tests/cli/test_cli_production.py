"""`perdure worker` as it runs in production: probes, metrics, logs, spans, processes and a locked cluster."""

import asyncio
import json
import signal
import socket
import sqlite3
import ssl
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import hpack
import psutil
import pytest
import trustme
from cli_kit import Forked, alive, descendants, get
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from support.agents import script
from support.kit import history_of, results_of, until

from perdure import Client, devserver

pytestmark = pytest.mark.timeout(300)

PROBED = ("--health-port", 0, "--log-format", "json")
OWN_WORKER = """
import asyncio, logging, os, warnings
from cli_agents import desk
from perdure import Worker
from temporalio.client import Client

logging.basicConfig()
logging.warning("two\\nlines")
warnings.warn("a warning")
own = asyncio.run(Client.connect(os.environ["TEMPORAL_ADDRESS"], namespace=os.environ["TEMPORAL_NAMESPACE"]))
worker = Worker(desk, temporal=own)
"""


def logged(command):
    return [json.loads(line) for line in command.err.rpartition("\n")[0].splitlines()]


def started(command):
    return [line["pid"] for line in logged(command) if line["event"] == "worker started"]


class Probes:
    @classmethod
    async def of(cls, command):
        await command.says("serving probes")
        self = cls()
        self.url = f"http://127.0.0.1:{next(line['port'] for line in logged(command) if 'port' in line)}"
        await self.until_ready(200)
        return self

    async def status(self, path):
        return (await get(self.url + path)).status_code

    async def until_ready(self, status):
        while await self.status("/readyz") != status:
            await asyncio.sleep(0.2)

    async def samples(self, name):
        families = list(text_string_to_metric_families((await get(f"{self.url}/metrics")).text))
        assert len({family.name for family in families}) == len(families)
        return [sample for family in families for sample in family.samples if sample.name == name]


async def test_a_ready_worker_object_gets_probes_metrics_and_json_logs(perdure, client, effects, tmp_path):
    (tmp_path / "own.py").write_text(OWN_WORKER)
    worker = perdure("worker", "own:worker", *PROBED, "--no-previews", PERDURE_DRAIN_SECONDS="100")
    probes, session = await Probes.of(worker), client.session("desk")
    await session.run("secret")
    (turns,) = await until(lambda: probes.samples("perdure_turns_total"))
    assert (turns.labels["status"], turns.value) == ("completed", 1)
    buckets = await probes.samples("perdure_turn_duration_seconds_bucket")
    assert {float(bucket.labels["le"]): bucket.value for bucket in buckets}[1800] == 1
    buckets = await probes.samples("temporal_request_latency_seconds_bucket")
    assert min(float(bucket.labels["le"]) for bucket in buckets) < 0.1
    assert await probes.status("/elsewhere") == 404
    assert "secret" not in str(await history_of(client.temporal, session.workflow_id))

    await session.send("work")
    await effects.seen("working")
    # Temporal's core, which is not Python, complains of this.
    await client.temporal.start_workflow("Unknown", id="stray", task_queue="perdure.desk")
    await worker.says("sdk_core")
    worker.process.terminate()
    await probes.until_ready(503)
    assert await probes.status("/livez") == 200
    effects.open("work")
    assert ((await worker).code, worker.out) == (0, "")
    lines = logged(worker)
    assert {"root", "py.warnings", "perdure", "temporalio"} <= {line["logger"] for line in lines}
    assert all({"timestamp", "level", "event", "pid"} <= line.keys() for line in lines)


async def test_a_worker_is_live_but_not_ready_while_its_store_is_out_of_reach(perdure, client, tmp_path):
    probes = await Probes.of(perdure("worker", "cli_agents:desk", *PROBED))
    with closing(sqlite3.connect(tmp_path / "store.db", timeout=60)) as lock:
        lock.execute("BEGIN IMMEDIATE")
        await probes.until_ready(503)
        assert await probes.status("/livez") == 200
    await probes.until_ready(200)


async def test_processes_share_one_health_port_are_replaced_and_drain(launch, cli_env, client, effects):
    parent = launch({**cli_env, "PERDURE_PROCESSES": "2"}, "worker", "cli_agents:desk", *PROBED)
    probes = await Probes.of(parent)
    psutil.Process(started(parent)[0]).kill()
    await until(lambda: len(started(parent)) == 3, timeout=100)
    await probes.until_ready(200)

    async def both_report():
        slots = await probes.samples("temporal_worker_task_slots_available")
        return {sample.labels["process"] for sample in slots} == {"0", "1"}

    await until(both_report)
    session, children = client.session("desk"), descendants(parent)
    await session.send("work")
    await effects.seen("working")
    parent.process.terminate()
    await until(lambda: parent.err.count("worker stopping") == 2)
    assert (await probes.status("/readyz"), await probes.status("/livez")) == (503, 200)
    effects.open("work")
    assert (await parent).code == 0
    assert [result.content for result in results_of(await session.memory())] == ["worked"]
    await until(lambda: not alive(children))


@pytest.mark.parametrize("signals", [[signal.SIGKILL], [signal.SIGINT] * 2], ids=["kill", "ctrl-c twice"])
async def test_no_process_outlives_its_supervisor(launch, cli_env, client, effects, signals):
    parent = launch(cli_env, "worker", "cli_agents:desk", "--processes", 2, "--drain-seconds", 100)
    await until(lambda: parent.err.count("worker started") == 2, timeout=100)
    session, children = client.session("desk"), descendants(parent)
    await session.send("work")
    await effects.seen("working")
    for number in signals:
        parent.process.send_signal(number)
        await until(lambda: parent.err.count("worker stopping") == 2)
    if drains := signals == [signal.SIGKILL]:
        effects.open("work")
    await until(lambda: not alive(children))
    assert len(results_of(await session.memory())) == drains


async def test_wrong_settings_are_named_in_one_line(perdure, launch, cli_env, tmp_path):
    worker = ("worker", "cli_agents:desk")
    (await launch(cli_env, "worker", "cli_agents:nobody", "--processes", 2)).assert_refused("has no 'nobody'")
    (await perdure(*worker, "--retention-days", 0)).assert_refused("retention_days")
    (await perdure("serve", PERDURE_LOG_FORMAT="xml")).assert_refused("must be text or json")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (line,) = logged(await perdure(*worker, "--health-port", port, "--log-format", "json"))
        assert line["level"] == "error" and f"port {port}" in line["event"]
        otlp = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{port}"}
        (await perdure(*worker, **otlp, OTEL_EXPORTER_OTLP_PROTOCOL="grpc")).assert_refused("http/protobuf")
        (tmp_path / "bare.py").write_text(
            "import sys\nfrom cli_agents import desk\nsys.modules['opentelemetry.sdk.trace'] = None"
        )
        (await perdure("worker", "bare:desk", **otlp)).assert_refused("`otel` extra")


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.batches += ExportTraceServiceRequest.FromString(body).resource_spans
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.batches = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


async def test_spans_reach_the_collector_by_the_time_the_worker_exits(perdure, client, effects, collector):
    worker = perdure(
        "worker",
        "cli_agents:desk",
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.server_port}",
        OTEL_BSP_SCHEDULE_DELAY="600000",
        OTEL_SERVICE_NAME="front-desk",
    )
    await worker.says("worker started")
    effects.open("work")
    await client.session("desk").run("work")
    await worker.says("turn ended")
    assert not collector.batches
    worker.process.terminate()
    assert (await worker).code == 0
    (batch,) = collector.batches
    spans = [span for scope in batch.scope_spans for span in scope.spans]
    names = [*["chat ScriptedModel"] * 2, "execute_tool work", "invoke_agent desk"]
    assert sorted(span.name for span in spans) == names and len({span.trace_id for span in spans}) == 1
    assert "front-desk" in str(batch.resource)


async def tls_proxy(address, authority, keys):
    """Ends TLS before a plain server, and notes each request's credentials."""

    async def requests(reader, writer):
        headers = hpack.Decoder()
        writer.write(await reader.readexactly(24))  # HTTP/2's greeting. Frames follow.
        while True:
            head = await reader.readexactly(9)
            body = await reader.readexactly(int.from_bytes(head[:3]))
            if head[3] == 1:
                keys.add(dict(headers.decode(body)).get("authorization"))
            writer.write(head + body)

    async def replies(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)

    async def connected(reader, writer):
        upstream, to_upstream = await asyncio.open_connection(*address.split(":"))
        with closing(writer), closing(to_upstream), suppress(OSError, EOFError):
            await asyncio.gather(requests(reader, to_upstream), replies(upstream, writer))

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("temporal.test").configure_cert(context)
    context.set_alpn_protocols(["h2"])
    return await asyncio.start_server(connected, "127.0.0.1", 0, ssl=context)


async def test_a_turn_survives_tls_an_api_key_and_no_eager_activities(
    launch, bare_env, store_url, effects, monkeypatch
):
    monkeypatch.setitem(devserver.SETTINGS, "system.enableActivityEagerExecution", "false")
    authority, keys = trustme.CA(), set()
    async with (
        devserver.dev_server() as server,
        await tls_proxy(server.address, authority, keys) as proxy,
        await Client.connect(server.client, store=store_url) as client,
    ):
        variables = {
            "TEMPORAL_ADDRESS": f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}",
            "TEMPORAL_API_KEY": "sesame",
            "TEMPORAL_TLS_SERVER_NAME": "temporal.test",
            "TEMPORAL_TLS_SERVER_CA_CERT_DATA": authority.cert_pem.bytes().decode(),
            "PERDURE_STORE": store_url,
            "EFFECTS": str(effects.folder),
        }
        worker = launch({**bare_env, **variables}, "worker", "support.agents:shop", how=Forked)
        await worker.says("worker started")
        session = client.session("shop")
        calls = [["act", {"label": "a", "gate": "go"}], ["act", {"label": "b", "gate": "go"}]]
        turn = await session.send(script(calls, "Done."))
        await until(lambda: len(effects.lines()) == 2)
        await session.interrupt()
        effects.open("go")
        assert (await turn.result()).status == "interrupted"
        assert (await (await session.resume()).result()).output == "Done."
        worker.process.terminate()
        assert (await worker).code == 0
    assert sorted(effects.lines()) == ["a", "b"]
    assert keys == {"Bearer sesame"} and "sesame" not in worker.err
