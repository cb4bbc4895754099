"""shard, as one task for each file."""

from pteline.stages import shard as stage
from pteline.tasks.stage import stage_task

shard = stage_task("shard", "shard {target.name} {target.prefix}parts")(stage.shard)
