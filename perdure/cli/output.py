"""Single lines: for the person on stderr, and for scripts on stdout."""

import json
import sys

from pydantic_core import to_jsonable_python

from perdure.cli import logs
from perdure.log import logger
from perdure.printing import inert


def one_line(text: object) -> str:
    return inert(" ".join(str(text).split()))


def tell(text: str) -> None:
    """For the person, and not for a pipe."""
    if logs.as_json:
        logger().info(text)
    else:
        print(one_line(text), file=sys.stderr, flush=True)


def complain(error: object) -> None:
    if logs.as_json:
        logger().error(str(error))
    else:
        tell(f"Error: {error}")


def json_line(value: object) -> str:
    """In ASCII, so that no terminal acts on it and no reader splits it."""
    return json.dumps(to_jsonable_python(value, bytes_mode="base64"))
