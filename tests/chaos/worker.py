"""python -m chaos.worker READY_FILE [--no-claim]"""

import asyncio
import ctypes
import logging
import os
import signal
import sys
import threading
from pathlib import Path

from chaos.agent import shop
from perdure import UnavailableError, Worker
from perdure.store import claims
from perdure.store.replies import Grant

COULD_NOT_START = 75
PR_SET_PDEATHSIG = 1


def turn_the_claim_off():
    """Leave no trace of a call in the store until its body has ended, as if there were no claims."""
    real_claim, real_finish, real_release = claims.claim, claims.finish, claims.release

    async def no_claim(ledger, call, epoch, claim):
        return Grant.of(ledger) if claims.may_begin(ledger, epoch, call) else None

    def claim_only_now(record):
        async def late(ledger, call, claim, **outcome):
            await real_claim(ledger, call, ledger.epoch, claim)
            await record(ledger, call, claim, **outcome)

        return late

    claims.claim = no_claim
    claims.finish, claims.release = claim_only_now(real_finish), claim_only_now(real_release)


def end_with_parent():
    """Its input ends when the campaign does. A frozen worker cannot see that, so Linux is asked as well."""
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


async def serve(ready):
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    try:
        # Runs complete and continue as new often, so that faults meet those moments too.
        async with Worker(shop, idle_seconds=0.5, max_history_events=150):
            ready.touch()
            await stopping.wait()
    except UnavailableError:
        if ready.exists():
            raise
        sys.exit(COULD_NOT_START)


if __name__ == "__main__":
    logging.basicConfig(format="%(created).3f %(levelname)s %(name)s %(message)s")
    end_with_parent()
    if "--no-claim" in sys.argv:
        turn_the_claim_off()
    asyncio.run(serve(Path(sys.argv[1])))
