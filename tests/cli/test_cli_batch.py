import json
import re

import pytest

from perdure import InvalidInputError
from perdure.cli.batch_input import Line, read_lines


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def test_files_are_read_as_people_save_them(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_bytes('\ufeff"a\u2028b\x85"\r\n\r\n  \n{"id": 7, "message": "c", "more": 1}'.encode())
    assert read_lines(path) == [Line(1, None, "a\u2028b\x85"), Line(4, 7, "c")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("plain words", "not one JSON value"),
        ('"a" "b"', "not one JSON value"),
        ('"\\ud800"', "not one JSON value"),
        ("[" * 5000, "not one JSON value"),
        ("7", "must be a JSON string"),
        ('{"mesage": "a"}', 'needs a "message"'),
        ('{"message": "a", "id": NaN}', '"id" must be'),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_spoils_only_itself(tmp_path, text, cause):
    (tmp_path / "in.jsonl").write_text(f'{text}\n"good"')
    bad, good = read_lines(tmp_path / "in.jsonl")
    assert cause in bad.fault and good == Line(2, None, "good")


def test_another_encoding_is_refused_by_line(tmp_path):
    (tmp_path / "in.jsonl").write_bytes('"a"\n"é"'.encode("latin-1"))
    with pytest.raises(InvalidInputError, match=r"Line 2 .* not UTF-8"):
        read_lines(tmp_path / "in.jsonl")


async def test_mending_a_line_and_retrying_repeats_nothing_that_finished(desk, perdure, effects, tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text('{"id": "t1", "message": "one"}\n"two\n"fail"\n"one"\n')
    first = await perdure("batch", "desk", path)
    assert [
        (r["line"], r["id"], r["output"], r["error"] and r["error"]["type"]) for r in records(first.out)
    ] == [
        (1, "t1", "echo: one", None),
        (2, None, None, "InvalidInputError"),
        (3, None, None, "ModelAuthError"),
        (4, None, "echo: one", None),
    ]
    assert first.code == 1 and "Line 2: The line is not one JSON value" in first.err

    path.write_text(path.read_text().replace('"two', '"two"'))
    effects.open("mended")
    advice = re.search(r"run it again with (.*)\.", first.err)[1].split()
    second = await perdure("batch", "desk", path, *advice, "--output", "out.jsonl")
    outputs = [record["output"] for record in records((tmp_path / "out.jsonl").read_text())]
    assert (second.code, outputs) == (0, ["echo: one", "echo: two", "echo: fail", "echo: one"])
    assert sorted(effects.lines()) == [f"asked '{word}'" for word in ("fail", "fail", "one", "one", "two")]


@pytest.mark.parametrize("source", ["in.jsonl", "-"])
async def test_other_input_under_the_same_name_gets_fresh_answers(desk, perdure, effects, tmp_path, source):
    async def run(text):
        (tmp_path / "in.jsonl").write_text(text)
        return await perdure("batch", "desk", source, input=text)

    await run('"one"\n"monday"')
    assert "earlier run" not in (await run('"one"\n"tuesday"')).err
    assert "2 of them came from an earlier run" in (await run('"one"\n"tuesday"')).err
    assert sorted(effects.lines()) == [f"asked '{word}'" for word in ("monday", "one", "one", "tuesday")]


async def test_a_batch_says_how_to_approve_a_call_that_holds_it_up(desk, perdure):
    batch = perdure("batch", "desk", "-", "--user", "ann", input='"pay 5"')
    await batch.says('pay({"amount": 5}) needs approval')
    command = re.search("perdure (approvals .*)", batch.err)[1]
    assert (await perdure(*command.split())).code == 0
    assert records((await batch).out)[0]["output"] == "The tool said: paid 5"


async def test_a_killed_batch_carries_on_where_it_was(desk, perdure, effects):
    arguments = {"input": '"one"\n"work"\n"three"\n'}
    first = perdure("batch", "desk", "-", "--concurrency", 1, **arguments)
    await effects.seen("working")
    first.process.kill()
    effects.open("work")
    second = await perdure("batch", "desk", "-", **arguments)
    assert [record["status"] for record in records(second.out)] == ["completed"] * 3
    assert effects.lines() == ["asked 'one'", "asked 'work'", "working", "asked 'three'"]


async def test_a_slip_destroys_neither_the_input_nor_earlier_results(desk, perdure, tmp_path):
    for name in ("in", "out"):
        (tmp_path / name).write_text('"kept"')
    (await perdure("batch", "desk", "in", "-o", "./in")).assert_refused("overwrite the input")
    (await perdure("batch", "dsk", "in", "-o", "out")).assert_refused("Did you mean 'desk'?")
    assert (tmp_path / "in").read_text() == (tmp_path / "out").read_text() == '"kept"'
