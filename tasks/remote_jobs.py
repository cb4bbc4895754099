"""The task that runs on a Dask worker."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from pteline.pipeline.remote_jobs import RemoteJob, run_remote_job


@task(cache_policy=NO_CACHE, persist_result=False)
def on_worker(job: str) -> str:
    """One step's job, from the shared store and into it."""
    return run_remote_job(RemoteJob.model_validate_json(job)).model_dump_json()
