name: smollm2-135m
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
targets:
  cpu:
    backend: xnnpack
    quantization: 8da4w
    max_seq_len: 1024
    prefill_ar_len: 128
