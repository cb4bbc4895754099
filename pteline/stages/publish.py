"""publish: store the bundle as a release, and point a channel to it."""

from pteline.cache.step import Result, Step
from pteline.deferred import Job, deferred_imports
from pteline.errors import PtelineError
from pteline.request.resolving import Target
from pteline.stages.run import Run
from pteline.stages.validate import Validated
from pteline.store.artifacts import Artifact
from pteline.store.publishing import RECEIPT_FILE, Receipt, still_stands

with deferred_imports():
    from pteline.stages.bundling import keep_adapter, publish_release


def publish(run: Run, target: Target, validated: Validated) -> Result:
    def is_published(artifact: Artifact) -> bool:
        try:
            return still_stands(target.releases, Receipt.read(artifact.folder / RECEIPT_FILE))
        except PtelineError:
            return False  # the job will say what is wrong with the store

    request, config, file = run.request, run.request.config, validated.file
    job = Job(publish_release).with_settings(
        name=config.name,
        target=target.name,
        checkpoint=request.checkpoint,
        tool_versions=target.tool_versions,
        runner=target.runner,
        channel=request.channel,
        note=config.publish.note,
    )
    adapter = None
    if request.checkpoint.adapter_files:
        keeping = Job(keep_adapter, {"checkpoint": request.checkpoint})
        adapter = run.build(Step("publish", "adapter", target.name, keeping, is_output=False, stays_here=True))
    step = Step(
        "publish",
        "",
        target.name,
        job,
        {
            "model": file.model,
            "twin": validated.twin.model if validated.twin else None,
            "quantized": file.quantized.decoder if target.backend.simulation else None,
            "adapter": adapter,
            "judged": validated.verdict,
            "reference": validated.reference.text,
        },
        unkeyed={
            "releases": target.releases.location,
            "kept": request.workspace.kept / config.name / target.name,
            "project": config.folder,
            "config": config.model_copy(update={"targets": {target.name: target.whole_options}}),
            "inputs": request.inputs,
        },
        disk_bytes=0 if config.publish.remote and target.releases.folder else target.file_bytes,
        still_holds=is_published,
    )
    return run.build(step)
