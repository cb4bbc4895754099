"""Registering each config's deployments and running what they schedule, as a job for a child process."""

import asyncio
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from prefect import Flow, get_client
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner
from prefect.schedules import Cron, Interval
from prefect.types.entrypoint import EntrypointType

from pteline.config import Config, load_config
from pteline.flows.form import export_config
from pteline.flows.watch import watch
from pteline.process.progress import report_text

_POLL_SECONDS = 2
_ONE_AT_A_TIME = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)


def run_deployments(configs: list[Path], owns_server: bool) -> None:
    """Reports its process id once all are registered. SIGTERM cancels the runs and pauses the schedules."""
    asyncio.run(_serve(configs, owns_server))


async def _serve(configs: list[Path], owns_server: bool) -> None:
    runner = Runner(name="pteline", query_seconds=_POLL_SECONDS, prefetch_seconds=_POLL_SECONDS, limit=None)
    for path in configs:
        config = load_config(path)
        await runner.aadd_deployment(_deployment(export_config, config, path))
        watching = _deployment(watch, config, path, concurrency_limit=_ONE_AT_A_TIME, schedules=_schedules(config))
        deployment_id = await runner.aadd_deployment(watching)
        if owns_server:
            await _free_slot(f"deployment:{deployment_id}")
    report_text(str(os.getpid()))
    await runner.start()


def _deployment(flow: Flow[..., Any], config: Config, path: Path, **options: Any) -> RunnerDeployment:
    return RunnerDeployment.from_flow(
        flow, config.name, parameters={"config": str(path)}, entrypoint_type=EntrypointType.MODULE_PATH, **options
    )


def _schedules(config: Config) -> list[Any]:
    if not (schedule := config.schedule):
        return []
    if schedule.cron:
        return [Cron(schedule.cron, timezone=schedule.timezone)]
    return [Interval(timedelta(seconds=schedule.interval or 0), timezone=schedule.timezone)]


async def _free_slot(limit: str) -> None:
    """The server keeps leases in memory, so after a kill nothing else would end that of the last run."""
    from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate

    async with get_client() as client:
        await client.update_global_concurrency_limit(limit, GlobalConcurrencyLimitUpdate(active_slots=0))
