"""ExecuTorch's own Qualcomm script, `llama.py`, with the help that it needs to run from the wheel."""

import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

from meta_checkpoint import write_meta_checkpoint
from pteline.backends.qnn.sdk import load_sdk
from pteline.data.samples import text_source

# Imported by the script, and not used by a compile from a converted checkpoint and a file of samples.
_UNUSED = ("datasets", "lm_eval", "soundfile", "torchtune", "torchvision")


def compile_command(checkpoint: Path, folder: Path) -> list[str]:
    """It calibrates on one conversation, the least that it takes, so that its time is as short as can be."""
    write_meta_checkpoint(checkpoint, folder)
    chat = next(sample.messages for sample in text_source([], "calibration").samples if not isinstance(sample, str))
    (folder / "samples.json").write_text(json.dumps([{"messages": chat}]))
    options = {
        "decoder_model": "smollm2_135m",
        "checkpoint": folder / "weights.pth",
        "params": folder / "params.json",
        "calib_samples": folder / "samples.json",
        "artifact": folder,
        "build_folder": folder,
        "soc_model": "SM8650",
        "model_mode": "hybrid",
        "prefill_ar_len": 128,
        "max_seq_len": 1024,
        "prompt": "Once upon a time",
    }
    return [sys.executable, __file__, "--compile_only", *(str(w) for k, v in options.items() for w in (f"--{k}", v))]


class _StandIns:
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in _UNUSED else None

    def create_module(self, spec):
        return MagicMock(__spec__=spec, __path__=[], EagerEvalWrapper=object, HFLM=object)

    def exec_module(self, module):
        pass


def main() -> None:
    load_sdk()
    import transformers  # noqa: F401  (before the stand-ins, which it would take for the real packages)

    sys.meta_path.append(_StandIns())
    from executorch.examples.qualcomm.oss_scripts.llama import Smollm2_135M, llama

    # The compiler refuses this online Hadamard together with split heads.
    type(Smollm2_135M).r3 = False
    llama.main()


if __name__ == "__main__":
    main()
