"""python -m support.worker READY_FILE MODULE:ATTR...   WORKER_OPTIONS holds options as JSON."""

import asyncio
import json
import os
import sys
from pathlib import Path
from pkgutil import resolve_name

from perdure import Worker


async def main(ready, *targets):
    worker = Worker(*map(resolve_name, targets), **json.loads(os.environ.get("WORKER_OPTIONS", "{}")))
    announcing = asyncio.create_task(worker.ready.wait())
    announcing.add_done_callback(lambda task: task.cancelled() or Path(ready).touch())
    await worker.run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
