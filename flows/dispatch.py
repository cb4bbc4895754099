"""Sending an order to the labs, and waiting for what comes of it."""

import contextlib
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from uuid import UUID

import httpx
from prefect import flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.states import Cancelled, Crashed, Scheduled

from pteline.device.orders import Need, Offer, Order, is_asked_for, mismatch
from pteline.device.readings import LabReport
from pteline.errors import LabError
from pteline.flows.device_registry import POOL, ignoring_status, read_labs, read_report
from pteline.flows.leases import Lease, Observer
from pteline.lab.staged_files import staged_files

_PLACING = threading.Lock()
_ATTEMPTS = 3
_POLL_SECONDS = 1
_LONGEST_POLL_SECONDS = 10
_ABSENCE_SECONDS = 60  # for a lab or a server that is just starting


@flow(name="pteline-device-run")
def device_run(order: str) -> None:
    """A lab's worker carries out the order, and attaches its report."""
    raise LabError(f"Only `pteline lab` takes these runs, from the work pool {POOL}.")


def dispatch(order: Order, files: Mapping[str, Path], remote: str) -> LabReport:
    """A lab's failure is tried again, on another device if there is one. `files` are by digest."""
    with get_client(sync_client=True) as client, contextlib.ExitStack() as stack:
        failures: list[LabReport] = []
        while len(failures) < _ATTEMPTS:
            offers, reason = _await_offers(client, order)
            if not offers:
                report = LabReport(outcome="not_run", message=reason)
                break
            failed = {failure.device.identity for failure in failures if failure.device}
            has_other = any(offer.identity not in failed for offer in offers)
            store = order.store or stack.enter_context(staged_files(remote, files))
            order = order.model_copy(update={"store": store, "avoid": sorted(failed) if has_other else []})
            if (report := _attempt(client, order, offers)).outcome != "lab_failed":
                break
            failures.append(report)
    if failures and report.outcome != "ran":
        report = failures.pop()
    return report.model_copy(update={"earlier_failures": [failure.message for failure in failures]})


def absence(order: Need) -> str | None:
    """Why no lab can take this order now."""
    with get_client(sync_client=True) as client:
        offers, reason = _matching(client, order)
    return None if offers else reason


def _matching(client: SyncPrefectClient, order: Need) -> tuple[list[Offer], str]:
    """The devices that can take the order, and why the others cannot."""
    labs = read_labs(client)
    online = [offer for lab in labs if lab.is_online for offer in lab.offers]
    reasons = [f"{o}: {why}" for o in online if is_asked_for(order, o) and (why := mismatch(order, o))]
    reasons += [f"the lab {lab.name} is offline" for lab in labs if lab.offers and not lab.is_online]
    details = "; ".join(reasons[:8]) or "start one with `pteline lab`, and see `pteline lab list`"
    return [o for o in online if not mismatch(order, o)], f"no lab has a device for it ({order.choice}): {details}"


def _await_offers(client: SyncPrefectClient, order: Order) -> tuple[list[Offer], str]:
    deadline = time.monotonic() + min(order.choice.timeout, _ABSENCE_SECONDS)
    while True:
        try:
            offers, reason = _matching(client, order)
        except httpx.HTTPError as error:
            offers, reason = [], f"the Prefect server does not answer ({type(error).__name__})"
        if offers or time.monotonic() + _POLL_SECONDS > deadline:
            return offers, reason
        time.sleep(_POLL_SECONDS)


def _attempt(client: SyncPrefectClient, order: Order, offers: list[Offer]) -> LabReport:
    if (run := _placed(client, order)) is None:
        return LabReport(outcome="lab_failed", message="the Prefect server did not take the order")
    observer, holder = Observer(client), None
    started = asked = answered = offered = time.monotonic()
    while time.monotonic() - answered < _ABSENCE_SECONDS:
        # A slow server is asked less often, or the orders that wait would crowd out new ones and the labs.
        time.sleep(min(_POLL_SECONDS + 5 * (time.monotonic() - asked), _LONGEST_POLL_SECONDS))
        asked = time.monotonic()
        with contextlib.suppress(httpx.HTTPError):
            # A lab takes the lease before the run and gives it up after, so the state is read first.
            was_waiting = _is_waiting(client, run.id)
            lease = next((lease for lease in observer.live_leases() if lease.run == run.id), None)
            holder, answered = lease or holder, time.monotonic()
            if not was_waiting and not lease:
                return read_report(client, run.id) or _lost(client, run.id, holder, offers)
            if was_waiting and not lease:
                usable, reason = _matching(client, order)
                offered = answered if any(offer.identity not in order.avoid for offer in usable) else offered
                if answered - offered > _ABSENCE_SECONDS:
                    return _given_up(client, run.id, LabReport(outcome="lab_failed", message=reason))
                if answered - started > order.choice.timeout:
                    message = f"no device was free within {order.choice.timeout:g} s (device.timeout)"
                    return _given_up(client, run.id, LabReport(outcome="not_run", message=message))
    return LabReport(outcome="lab_failed", message="the Prefect server stopped answering")


def _placed(client: SyncPrefectClient, order: Order) -> FlowRun | None:
    """On SQLite the server answers 503, and stores nothing, whenever this meets another write."""
    parameters = {"order": order.model_dump_json()}
    with _PLACING, contextlib.suppress(httpx.HTTPError):
        for _ in range(_ATTEMPTS):
            with ignoring_status(503):
                return client.create_flow_run(
                    device_run, order.title, parameters, state=Scheduled(), work_pool_name=POOL
                )
    return None


def _is_waiting(client: SyncPrefectClient, run: UUID) -> bool:
    state = client.read_flow_run(run).state
    return bool(state and state.is_scheduled())


def _lost(client: SyncPrefectClient, run: UUID, holder: Lease | None, offers: list[Offer]) -> LabReport:
    state = client.read_flow_run(run).state
    if state and (state.is_cancelled() or state.is_cancelling()):
        return _given_up(client, run, LabReport(outcome="not_run", message="its run was cancelled in Prefect"))
    device = next((o for o in offers if holder and (o.lab, o.identity) == (holder.lab, holder.identity)), None)
    message = f"{device or 'a device'}: its lab stopped answering in mid-run"
    client.set_flow_run_state(run, Crashed(message=message), force=True)
    return LabReport(outcome="lab_failed", device=device, message=message)


def _given_up(client: SyncPrefectClient, run: UUID, report: LabReport) -> LabReport:
    client.set_flow_run_state(run, Cancelled(message=report.message), force=True)
    return report
