"""The part of a release that an app ships, with nothing of the machine that made it."""

from pteline.backends import BACKENDS
from pteline.checkpoint.frontend import STORY_PROMPT
from pteline.checkpoint.templates import TEMPLATE_FILE
from pteline.checkpoint.tokenizer import Tokenizer, TokenSettings
from pteline.checkpoint.tokenizer_files import TOKENIZER_CONFIG, TOKENIZER_FILE
from pteline.data.rows import Chat
from pteline.evaluation.answers import question_of
from pteline.evaluation.golden import golden_of
from pteline.store.app_folder import AppRelease
from pteline.store.bundle import APP_RELEASE_FILE, DESCRIPTIONS, GOLDEN_FILE, TASK_DIGESTS_FILE
from pteline.store.entries import Entry, FileFacts
from pteline.store.pulling import ForApp
from pteline.store.releases import ReleaseStore
from pteline.store.verification import damage_error, problem_with


def for_app(store: ReleaseStore, entry: Entry) -> ForApp:
    manifest, options = entry.manifest, entry.manifest.options
    backend, tokenizer = BACKENDS[options["backend"]], _tokenizer(store, entry)
    left_out = {*DESCRIPTIONS, TASK_DIGESTS_FILE, *backend.notes} - {GOLDEN_FILE}
    names, texts = [name for name in entry.files if name not in left_out], dict[str, str]()
    # Earlier releases lack these two.
    if TOKENIZER_CONFIG not in names:
        texts[TOKENIZER_CONFIG] = tokenizer.config_text
    if GOLDEN_FILE not in names:
        asked = Chat(messages=[{"role": "user", "content": STORY_PROMPT}]) if tokenizer.chat_template else STORY_PROMPT
        texts[GOLDEN_FILE] = golden_of([(question_of(asked, tokenizer), None)]).to_json()
    added = {name: text.encode() for name, text in texts.items()}
    files = {name: entry.files[name] for name in names} | {name: FileFacts.of(data) for name, data in added.items()}
    release = AppRelease(
        **manifest.model_dump(include={"name", "target", "identity"}),
        version=entry.version,
        backend=backend.name,
        runner=manifest.runner.name,
        executorch=manifest.runner.release,
        tools={name: manifest.versions[name] for name in backend.tools if name in manifest.versions},
        runner_flags=manifest.runner.flags,
        temperature_scale=manifest.runner.temperature_scale,
        max_seq_len=options["max_seq_len"],
        prefill_ar_len=options["prefill_ar_len"],
        stop_ids=tokenizer.settings.stop_ids,
        stop_tokens=list(map(tokenizer.piece, tokenizer.settings.stop_ids)),
        files={name: facts.sha256 for name, facts in sorted(files.items())},
    )
    return ForApp(names, added | {APP_RELEASE_FILE: release.to_json().encode()})


def _tokenizer(store: ReleaseStore, entry: Entry) -> Tokenizer:
    def text_of(name: str) -> str:
        chunks = list[bytes]()
        if problem := problem_with(entry, name, store.measure(entry.key_of(name), chunks.append)):
            raise damage_error(store, problem)
        return b"".join(chunks).decode()

    template = text_of(TEMPLATE_FILE) if TEMPLATE_FILE in entry.files else None
    return Tokenizer(text_of(TOKENIZER_FILE), TokenSettings.model_validate(entry.manifest.tokens), template)
