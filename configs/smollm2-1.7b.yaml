name: smollm2-1.7b
model:
  source: HuggingFaceTB/SmolLM2-1.7B-Instruct
max_memory: 10GB
targets:
  cpu:
    backend: xnnpack
    quantization: 8da4w
    effort: fast
    max_seq_len: 2048
    prefill_ar_len: 256
  sm8650:
    backend: qnn
    soc: SM8650
    quantization: 16a4w_block
    effort: fast
    model_mode: hybrid
    max_seq_len: 2048
    prefill_ar_len: 256
    num_sharding: 4
publish:
  dvc: false  # in a project of your own, leave this out to have DVC version each release
