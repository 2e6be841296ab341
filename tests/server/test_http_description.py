import asyncio
import json
import sys
from typing import get_args

from http_kit import start, waiting

from perdure import Event


async def test_the_description_has_every_event_and_one_error_format(http):
    description = (await http.get("/openapi.json")).json()
    paths, schemas = description["paths"], description["components"]["schemas"]
    turns = paths["/agents/{agent}/turns"]["post"]["responses"]
    assert {"200", "202", "413", "502", "504"} <= turns.keys()
    union = turns["200"]["content"]["text/event-stream"]["schema"]["properties"]["data"]["contentSchema"][
        "oneOf"
    ]
    names = {kind.__name__ for kind in get_args(get_args(Event)[0])}
    assert {each["$ref"].rpartition("/")[2] for each in union} == names <= schemas.keys()
    answers = [
        item for path in paths.values() for route in path.values() for item in route["responses"].items()
    ]
    errors = {json.dumps(answer["content"]) for status, answer in answers if status >= "400"}
    assert errors == {'{"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}'}


async def test_schemathesis_finds_no_server_error_and_nothing_undescribed(http, tmp_path):
    await start(http, "refund 7", session_id="s")
    (approval,) = await waiting(http)
    await http.post(
        f"/approvals/{approval['id']}", json={"decision": "deny"}
    )  # Or a turn could queue for ever.
    # Real names, so that generated requests get past the 404. A stream that follows would never end.
    (tmp_path / "schemathesis.toml").write_text(
        f'[parameters]\n"path.agent" = "shop"\n"path.session_id" = "s"\n'
        f'"path.approval_id" = "{approval["id"]}"\n"query.follow" = "false"\n'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{http.base_url}/openapi.json"),
        *("--checks", checks, "--phases", "fuzzing", "--seed", "1", "--max-examples", "5"),
        *("--exclude-method", "DELETE", "--suppress-health-check", "all", "--request-timeout", "60"),
        *("--header", "Authorization: Bearer key-ann"),
        cwd=tmp_path,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output = (await process.communicate())[0].decode()
    assert process.returncode == 0 and "Tested: 16" in output, output
