"""The task that follows publish in a DVC project."""

from prefect import task
from prefect.cache_policies import NO_CACHE

from pteline.pipeline.recording import record

record_in_dvc = task(name="record", task_run_name="record in DVC", cache_policy=NO_CACHE, persist_result=False)(record)
