"""A lab's worker: it offers its devices, and takes from the work pool the runs that one of them can do.

Prefect's own workers claim any run in a queue, and execute whatever code it names. This one takes a device's lease
first, and runs nothing but an order. It only ever calls out.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import SetStateStatus
from prefect.states import Cancelled, Completed, Crashed, Failed, Pending, Running

from pteline.device.orders import Offer, Order, mismatch
from pteline.device.readings import LabReport
from pteline.errors import LabError
from pteline.flows.device_registry import POOL, create_pool, post_offers, post_report
from pteline.flows.leases import Hold, Lease, Observer, take
from pteline.lab.config import LabConfig
from pteline.lab.discovery import find_devices
from pteline.lab.running import carry_out
from pteline.store.workspace import Workspace

_POLL_SECONDS = 1
_HEARTBEAT_SECONDS = 10
_DISCOVERY_SECONDS = 5
_STOP_SECONDS = 10
_ABANDONED_SECONDS = 600  # past an order's own timeout, which allows for clocks that differ


class LabWorker:
    def __init__(self, lab: LabConfig, offers: list[Offer], workspace: Workspace, say: Callable[[str], None]) -> None:
        self._lab, self._offers, self._workspace, self._say = lab, offers, workspace, say
        self._runs: dict[Hold, threading.Thread] = {}
        self._troubles: dict[str, str] = {}
        self._stopping = threading.Event()
        self._posting = threading.Lock()

    def work(self, logs: Path, on_ready: Callable[[], None]) -> None:
        """Ends only by an interrupt. A server or an adb that goes away is waited for."""
        with get_client(sync_client=True) as client:
            self._register(client)
            for task, seconds in ((self._register, _HEARTBEAT_SECONDS), (self._discover, _DISCOVERY_SECONDS)):
                threading.Thread(target=self._repeat, args=(task, client, seconds), daemon=True).start()
            observer = Observer(client)
            try:
                on_ready()
                self._repeat(lambda client: self._take_runs(client, observer, logs), client, _POLL_SECONDS)
            finally:
                self._stop(client)

    def _repeat(self, task: Callable[[SyncPrefectClient], None], client: SyncPrefectClient, seconds: float) -> None:
        while not self._stopping.wait(seconds):
            with self._surviving(task.__name__):
                task(client)

    @contextlib.contextmanager
    def _surviving(self, task: str) -> Iterator[None]:
        try:
            yield
            self._troubles.pop(task, None)
        except Exception as error:
            # Only the class of the client's errors, whose words quote the server's address.
            words = str(error) if isinstance(error, LabError) else f"a call failed ({type(error).__name__})"
            if words not in self._troubles.values():
                self._say(f"Trying again, since {words}.")
            self._troubles[task] = words

    def _register(self, client: SyncPrefectClient) -> None:
        create_pool(client)
        with self._posting:
            post_offers(client, self._lab.name, self._offers)
        client.send_worker_heartbeat(POOL, self._lab.name, _HEARTBEAT_SECONDS)

    def _discover(self, client: SyncPrefectClient) -> None:
        before, self._offers = self._offers, find_devices(self._lab, self._offers)
        for offer in self._offers:
            if offer not in before:
                self._say(f"{offer}: {offer.problem or 'ready'}")
        if self._offers != before:
            self._register(client)

    def _take_runs(self, client: SyncPrefectClient, observer: Observer, logs: Path) -> None:
        self._runs = {hold: thread for hold, thread in self._runs.items() if thread.is_alive()}
        waiting = [entry.flow_run for entry in client.get_scheduled_flow_runs_for_work_pool(POOL)]
        taken = {lease.identity for lease in observer.live_leases()}
        for run in waiting:
            if not (order := _order_of(client, run)):
                continue
            for offer in self._offers:
                if offer.identity in (*taken, *order.avoid) or mismatch(order, offer):
                    continue
                lease = Lease(identity=offer.identity, lab=self._lab.name, run=run.id, seconds=self._lab.lease)
                taken.add(offer.identity)
                if not (hold := take(client, lease)):
                    continue
                if _claim(client, run.id, offer):
                    arguments = (client, run.id, order, offer, hold, logs / f"{run.id}.log")
                    self._runs[hold] = threading.Thread(target=self._run, args=arguments, daemon=True)
                    self._runs[hold].start()
                else:
                    hold.release()
                    taken.remove(offer.identity)
                break

    def _run(self, client: SyncPrefectClient, run: UUID, order: Order, offer: Offer, hold: Hold, log: Path) -> None:
        self._say(f"{order.title}: started on {offer.serial}")
        with self._surviving("report"), hold.kept(lambda: _is_running(client, run)):
            report = carry_out(order, offer, self._lab, self._workspace, log, hold)
            if hold.is_set():  # another run may have had the device, so no time can be trusted
                message = f"{offer}: the lab was stopped, or lost its lease"
                report = LabReport(outcome="lab_failed", device=offer, message=message)
            failures = [trial.failure for trial in report.trials.values() if trial.failure]
            self._say(f"{order.title}: {report.message or next(iter(failures), 'ran')}")
            if _is_running(client, run):
                post_report(client, run, report)
                if report.outcome == "lab_failed":
                    client.set_flow_run_state(run, Crashed(message=report.message))
                else:
                    client.set_flow_run_state(run, Failed(message=failures[0]) if failures else Completed())
        if log.exists() and not log.stat().st_size:
            log.unlink()

    def _stop(self, client: SyncPrefectClient) -> None:
        self._stopping.set()
        deadline = time.monotonic() + _STOP_SECONDS
        for hold in self._runs:
            hold.set()
        for thread in self._runs.values():
            thread.join(max(0, deadline - time.monotonic()))
        self._offers = []
        with contextlib.suppress(Exception), self._posting:
            post_offers(client, self._lab.name, [])


def _order_of(client: SyncPrefectClient, run: FlowRun) -> Order | None:
    try:
        order = Order.parse(run.parameters["order"])
    except (KeyError, TypeError, ValueError):
        return None  # a newer lab may know it
    if run.created and (datetime.now(UTC) - run.created).total_seconds() > order.choice.timeout + _ABANDONED_SECONDS:
        client.set_flow_run_state(run.id, Cancelled(message="No pipeline waits for it any more."))
        return None
    return order


def _claim(client: SyncPrefectClient, run: UUID, offer: Offer) -> bool:
    """The server lets only one worker move a run from Scheduled to Pending."""
    state = client.read_flow_run(run).state
    if (
        not (state and state.is_scheduled())
        or client.set_flow_run_state(run, Pending()).status != SetStateStatus.ACCEPT
    ):
        return False
    return client.set_flow_run_state(run, Running(message=f"On {offer}.")).status == SetStateStatus.ACCEPT


def _is_running(client: SyncPrefectClient, run: UUID) -> bool:
    state = client.read_flow_run(run).state
    return bool(state and state.is_running())
