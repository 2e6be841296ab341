"""Short campaigns. `python -m chaos` runs the full one."""

import pytest
from support.services import if_installed

from chaos import campaign
from chaos.faults import KINDS

pytestmark = pytest.mark.timeout(400)


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_the_promises_hold_under_every_kind_of_fault(store, tmp_path):
    kinds = [kind for kind in KINDS if kind != "temporal_outage"]
    with if_installed():
        report = await campaign.run(tmp_path, store, seed=1, turns=30, sessions=4, kinds=kinds)
    assert report.verdict.violations == []
    assert report.turns >= 30 and report.verdict.results["ok"]
    assert all(report.faults[kind] for kind in kinds if store == "postgres" or "postgres" not in kind)


async def test_with_the_claim_turned_off_the_campaign_sees_a_body_run_twice(tmp_path):
    report = await campaign.run(
        tmp_path, "sqlite", 1, turns=1, sessions=4, kinds=["kill_in_tool"], claim=False
    )
    assert any("ran 2 times" in violation for violation in report.verdict.violations)
