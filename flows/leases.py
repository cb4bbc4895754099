"""One run a device at a time.

A lease is a Prefect variable: its name is unique, so creating it decides who holds it. Prefect's own concurrency leases
live in the server's memory, and a restart would leave a device taken for good. No two clocks are compared: the holder
counts, and whoever sees the count stand still for the lease's time may remove it.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import VariableCreate

from pteline.files import value_digest
from pteline.flows.device_registry import Lab, delete_variable, ignoring_status, read_labs, variables
from pteline.records import Stored

_LEASES = "pteline-lease-"
_RENEWALS = 6  # in a lease's time
_TRUSTED_SHARE = 0.75  # of it, so that a holder who is cut off has stopped before another begins


class Lease(Stored):
    identity: str
    lab: str
    run: UUID
    seconds: float
    count: int = 0


class Observer:
    def __init__(self, client: SyncPrefectClient) -> None:
        self._client = client
        self._first_seen: dict[tuple[UUID, int], float] = {}

    def live_leases(self) -> list[Lease]:
        """Removes those that have expired."""
        asked = time.monotonic()
        leases = {variable.id: Lease.model_validate(variable.value) for variable in variables(self._client, _LEASES)}
        states = [(key, lease.count) for key, lease in leases.items()]
        self._first_seen = {state: self._first_seen.get(state, time.monotonic()) for state in states}
        for (key, _), since in self._first_seen.items():
            if asked - since > leases[key].seconds:
                delete_variable(self._client, key)
                del leases[key]
        return list(leases.values())


class Hold(threading.Event):
    """Is set once the holder must stop: the lease could not be renewed in time, or the work is no longer wanted."""

    def __init__(self, client: SyncPrefectClient, variable_id: UUID, lease: Lease, since: float) -> None:
        super().__init__()
        self._client, self._id, self._lease, self._since = client, variable_id, lease, since

    def is_set(self) -> bool:
        if time.monotonic() - self._since > _TRUSTED_SHARE * self._lease.seconds:
            self.set()
        return super().is_set()

    @contextlib.contextmanager
    def kept(self, is_wanted: Callable[[], bool]) -> Iterator[None]:
        threading.Thread(target=self._renew, args=(is_wanted,), daemon=True).start()
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        self.set()
        with contextlib.suppress(Exception):  # it expires
            delete_variable(self._client, self._id)

    def _renew(self, is_wanted: Callable[[], bool]) -> None:
        while not self.wait(self._lease.seconds / _RENEWALS):
            self._lease, asked = self._lease.model_copy(update={"count": self._lease.count + 1}), time.monotonic()
            with contextlib.suppress(Exception):  # is_set tells when too many have failed
                body = {"value": self._lease.model_dump(mode="json")}
                self._client.request("PATCH", "/variables/{id}", path_params={"id": self._id}, json=body)
                self._since = asked
                if not is_wanted():
                    self.set()


def take(client: SyncPrefectClient, lease: Lease) -> Hold | None:
    name, asked = _LEASES + value_digest(lease.identity)[:16], time.monotonic()
    with ignoring_status(409):
        variable = client.create_variable(VariableCreate(name=name, value=lease.model_dump(mode="json")))
        return Hold(client, variable.id, lease, asked)
    return None


def labs_and_leases() -> tuple[list[Lab], set[str]]:
    """The second result has the identities of the devices that are taken."""
    with get_client(sync_client=True) as client:
        return read_labs(client), {lease.identity for lease in Observer(client).live_leases()}
