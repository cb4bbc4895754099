"""Prefect events, on which automations can notify."""

from prefect.events import emit_event

from pteline.pipeline.events import ReleaseEvent


def announce(events: list[ReleaseEvent]) -> None:
    for event in events:
        if event.is_news:
            resource = {
                "prefect.resource.id": f"pteline.release.{event.name}.{event.target}",
                "prefect.resource.name": f"{event.name}: {event.target}",
                "pteline.channel": event.channel,
            }
            payload = {"name": event.name, "target": event.target, "channel": event.channel, **event.details}
            emit_event(f"pteline.release.{event.status}", resource, payload=payload)
