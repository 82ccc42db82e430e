"""Set TRIOLET_TEST_MODEL to run these on a pretrained model instead of the tiny one."""

import os

import pytest

import triolet
from tests.support.founding import ENGINE_OPTIONS, SCENARIOS, run_scenario
from tests.support.server import open_server


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
async def test_founding_report(scenario, tiny_model):
    model = os.environ.get("TRIOLET_TEST_MODEL", tiny_model)
    async with (
        triolet.open_engine(model, **ENGINE_OPTIONS) as engine,
        open_server(engine) as server,
    ):
        await run_scenario(scenario, server.address)
        await server.settle()
