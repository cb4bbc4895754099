"""The ladder's last rung. It passes only if a real device ran the file."""

from pteline.device.options import DeviceGates
from pteline.device.results import DeviceResult
from pteline.device.tuning import Tuning
from pteline.evaluation.checks import agreement_check, at_least, at_most
from pteline.evaluation.measurements import Check, Rung

_NOT_RUN = {"lab_failed": "lab", "not_run": "no_device"}  # with the cause under require_device


def device_rung(result: DeviceResult | None, gates: DeviceGates) -> Rung:
    checks = _checks(result, gates) if result else []
    rung = Rung(name="device", title="the .pte on a device", status="not run", checks=checks)
    if not result or result.outcome not in ("measured", "model_failed"):
        return rung
    return rung.model_copy(update={"status": "passed" if all(check.passed for check in checks) else "failed"})


def device_warnings(result: DeviceResult | None, gates: DeviceGates, tuning: Tuning | None) -> list[str]:
    warnings = []
    if tuning and not tuning.best:
        warnings.append(f"The keys that are `auto` were not tuned, and are near their defaults. {tuning.message}")
    if result and result.outcome in _NOT_RUN:
        unchecked = f" So {' and '.join(keys)} went unchecked." if (keys := gates.keys_set) else ""
        warnings.append(f"It was not run on a device: {_reason(result).rstrip('.')}.{unchecked}")
    return warnings


def _checks(result: DeviceResult, gates: DeviceGates) -> list[Check]:
    if cause := _NOT_RUN.get(result.outcome):
        detail = f"require_device is set, and {_reason(result)}"
        return [Check(name="require_device", passed=False, detail=detail, cause=cause)] if gates.require_device else []
    if result.agreement:
        checks = [agreement_check("device_parity", result.message, result.agreement, "device")]
    else:
        checks = [Check(name="device_parity", passed=False, detail=result.message, cause="device")]
    if result.speeds and gates.max_ttft_ms:
        slowest = max(speed.ttft_ms.median for speed in result.speeds)
        checks.append(
            at_most("max_ttft_ms", "the first token's time (max_ttft_ms)", slowest, gates.max_ttft_ms, "ms", "speed")
        )
    if result.speeds and (least := gates.min_decode_tps):
        what = "the decode rate (min_decode_tps)" + ("" if result.decode_tps else ", since the model stopped at once,")
        checks.append(at_least("min_decode_tps", what, result.decode_tps or 0, least, "tokens/s", "speed"))
    return checks


def _reason(result: DeviceResult) -> str:
    return f"the lab failed: {result.message}" if result.outcome == "lab_failed" else result.message
