# The checkpoint is gated: accept Meta's licence on the hub, and run `hf auth login`.
name: llama3.2-1b
model:
  source: meta-llama/Llama-3.2-1B-Instruct
targets:
  sm8650:
    backend: qnn
    soc: SM8650
    quantization: 16a4w
    model_mode: hybrid
    max_seq_len: 2048
    prefill_ar_len: 256
    num_sharding: 4
publish:
  dvc: false  # in a project of your own, leave this out to have DVC version each release
