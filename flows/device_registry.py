"""What labs and pipelines share on the Prefect server: a work pool, offers and reports."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, VariableCreate, WorkPoolCreate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId
from prefect.client.schemas.objects import Variable, WorkerStatus
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound

from pteline.device.orders import Offer
from pteline.device.readings import LabReport
from pteline.files import value_digest

POOL = "pteline-labs"
_OFFERS = "pteline-device-"
_PAGE = 200


class Lab(NamedTuple):
    name: str
    is_online: bool
    offers: list[Offer]


def create_pool(client: SyncPrefectClient) -> None:
    pool = WorkPoolCreate(name=POOL, type="pteline-lab", description="Start a worker with `pteline lab CONFIG`.")
    with contextlib.suppress(ObjectAlreadyExists):
        client.create_work_pool(pool)


def variables(client: SyncPrefectClient, prefix: str) -> list[Variable]:
    found: list[Variable] = []
    while True:
        body = {"variables": {"name": {"like_": f"{prefix}%"}}, "offset": len(found), "limit": _PAGE}
        page = client.request("POST", "/variables/filter", json=body).json()
        found += map(Variable.model_validate, page)
        if len(page) < _PAGE:
            return found


def delete_variable(client: SyncPrefectClient, variable_id: UUID) -> None:
    with ignoring_status(404):
        client.request("DELETE", "/variables/{id}", path_params={"id": variable_id})


@contextlib.contextmanager
def ignoring_status(*codes: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if getattr(getattr(error, "response", None), "status_code", None) not in codes:
            raise


def post_offers(client: SyncPrefectClient, lab: str, offers: list[Offer]) -> None:
    """Replaces what this lab offered before. A variable is small, so each device has its own."""
    prefix = f"{_OFFERS}{value_digest(lab)[:12]}-"
    values = {prefix + value_digest(offer.to_json())[:12]: offer.model_dump(mode="json") for offer in offers}
    posted = {variable.name: variable.id for variable in variables(client, prefix)}
    for name in values.keys() - posted.keys():
        client.create_variable(VariableCreate(name=name, value=values[name]))
    for name in posted.keys() - values.keys():
        delete_variable(client, posted[name])


def read_labs(client: SyncPrefectClient) -> list[Lab]:
    try:
        workers = client.read_workers_for_work_pool(POOL)
    except ObjectNotFound:
        return []
    offers = sorted((Offer.model_validate(v.value) for v in variables(client, _OFFERS)), key=lambda o: o.serial)
    return [
        Lab(worker.name, worker.status == WorkerStatus.ONLINE, [o for o in offers if o.lab == worker.name])
        for worker in sorted(workers, key=lambda worker: worker.name)
    ]


def post_report(client: SyncPrefectClient, run: UUID, report: LabReport) -> None:
    client.create_artifact(ArtifactCreate(type="result", data=report.model_dump(mode="json"), flow_run_id=run))


def read_report(client: SyncPrefectClient, run: UUID) -> LabReport | None:
    found = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[run])))
    return LabReport.model_validate(found[0].data) if found else None
