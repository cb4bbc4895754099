"""Finding the float model that a release was made from, also after its adapter has been trained anew."""

from pathlib import Path

from pteline.checkpoint.adapter import ADAPTER_CONFIG
from pteline.checkpoint.source import ModelSource, is_unpulled
from pteline.errors import InputError
from pteline.model.reader import Checkpoint, model_files
from pteline.sources.fetching import read_source
from pteline.store.bundle import Bundle
from pteline.store.workspace import Workspace, find_stand_in


def float_model(bundle: Bundle, source: str | None, adapter: str | None, workspace: Path) -> Checkpoint:
    """`source` and `adapter` take the place of those that the manifest names."""
    manifest, inputs = bundle.manifest, bundle.manifest.inputs
    model = {key: place for key, place in manifest.config["model"].items() if isinstance(place, str)}
    revision, advice = inputs.revision, "Pass the checkpoint that it was made from with --model."
    if origin := inputs.adapter:
        advice = "Pass the --workspace that built it, or its base with --model and its adapter with --adapter."
        kept = find_stand_in(bundle, "adapter", workspace) if "adapter" in manifest.stand_ins else None
        is_named = source and (Path(source).expanduser() / ADAPTER_CONFIG).exists()
        adapter = adapter or (str(kept) if kept and not is_named else None)
        if adapter and "adapter" not in model:  # model.source was the adapter
            model, revision = {key: model[key] for key in model if key != "repo"}, origin.base_revision
            model["source"] = origin.base
        elif is_named:
            model.pop("adapter", None)
    model |= {"adapter": adapter} if adapter else {}

    paths = {
        key: Path(place) for key, place in model.items() if not (key == "source" and revision) and place != adapter
    }
    moved = [key for key, path in paths.items() if path.is_absolute() and not (path.exists() or is_unpulled(path))]
    if moved and not source:
        raise InputError(f"The bundle's model.{moved[0]} is no longer at {model[moved[0]]}. {advice}")
    found = {"source": source, "repo": None, "revision": None} if source else {"revision": revision}
    given = ModelSource(**{key: place for key, place in model.items() if key not in moved} | found)
    checkpoint, _ = read_source(given, Workspace(workspace), to_export=False)
    if sorted(model_files(checkpoint.files).values()) != sorted(model_files(inputs.checkpoint_files).values()):
        named = checkpoint.adapter or checkpoint.folder
        raise InputError(f"{named} is not this bundle's float model: its files differ. {advice}")
    return checkpoint
