"""validate, as one task for each target. A rejected file fails it."""

from pteline.stages import validate as stage
from pteline.tasks.stage import stage_task

validate = stage_task("validate", "validate {target.name}")(stage.validate)
