"""calibrate, as two tasks: quantize needs only the first, and validate the second."""

from pteline.stages import calibrate as stage
from pteline.tasks.stage import stage_task

calibrate = stage_task("calibrate", "calibrate statistics")(stage.calibrate)
take_reference = stage_task("calibrate", "calibrate reference")(stage.take_reference)
