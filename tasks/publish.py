"""publish, as one task for each target."""

from pteline.stages import publish as stage
from pteline.tasks.stage import stage_task

publish = stage_task("publish", "publish {target.name}")(stage.publish)
