"""How to call ExecuTorch's stock runner for text."""

from pteline.store.bundle import TEXT_RUNNER, Runner


def text_runner(context: int, adds_bos: bool) -> Runner:
    command = f"llama_main --model_path=model.pte --tokenizer_path=tokenizer.json --seq_len={context}"
    command += " --num_bos=1" * adds_bos + " --prompt='Once upon a time'"
    return Runner(name=TEXT_RUNNER, release="1.5", command=command, flags={"num_bos": str(int(adds_bos))})
