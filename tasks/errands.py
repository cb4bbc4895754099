"""The task that runs on a Dask worker."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from pteline.pipeline.errands import Errand, run_errand


@task(cache_policy=NO_CACHE, persist_result=False)
def on_worker(errand: str) -> str:
    """One step's job, from the shared store and into it."""
    return run_errand(Errand.model_validate_json(errand)).model_dump_json()
