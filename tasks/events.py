"""Prefect events, on which automations can notify."""

from prefect.events import emit_event

from pteline.pipeline.tidings import Tiding


def announce(tidings: list[Tiding]) -> None:
    for tiding in tidings:
        if tiding.is_news:
            resource = {
                "prefect.resource.id": f"pteline.release.{tiding.name}.{tiding.target}",
                "prefect.resource.name": f"{tiding.name}: {tiding.target}",
            }
            payload = {"name": tiding.name, "target": tiding.target, **tiding.details}
            emit_event(f"pteline.release.{tiding.status}", resource, payload=payload)
