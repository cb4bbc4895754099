"""quantize, as one task for each target."""

from pteline.stages import quantize as stage
from pteline.tasks.stage import stage_task

quantize = stage_task("quantize", "quantize {target.name}")(stage.quantize)
