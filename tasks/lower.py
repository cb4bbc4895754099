"""lower, as one task for each shard and one for each file. Tuning's choice counts as part of it."""

from pteline.stages import devices, lower
from pteline.tasks.stage import stage_task

lower_shard = stage_task("lower", "lower {target.name} {target.prefix}part-{number}")(lower.lower_shard)
assemble = stage_task("lower", "lower {target.name} {target.prefix}assembly")(lower.assemble)
choose = stage_task("lower", "lower {target.name} choice")(devices.choose)
