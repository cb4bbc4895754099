name: smollm2-135m
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
targets:
  cpu:
    backend: xnnpack
    quantization: 8da4w
    max_seq_len: 1024
    prefill_ar_len: 256
  sm8650:
    backend: qnn
    soc: SM8650
    quantization: 16a8w
    model_mode: hybrid
    max_seq_len: 1024
    prefill_ar_len: 128
    num_sharding: 3
publish:
  dvc: false  # in a project of your own, leave this out to have DVC version each release
