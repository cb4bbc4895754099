name: smolvlm-256m
model:
  source: HuggingFaceTB/SmolVLM-256M-Instruct
validation:
  max_kl: 0.15
targets:
  cpu:  # its vision_encoder takes one 512 by 512 tile as uint8, and normalises it
    backend: xnnpack
    quantization: 8da4w
    encoder_quantization: 8da8w
    max_seq_len: 2048  # a tile takes 64 tokens, and a split picture up to 17 tiles
    prefill_ar_len: 128
  sm8650:
    backend: qnn
    soc: SM8650
    quantization: 16a8w
    encoder_quantization: 16a8w
    max_seq_len: 1024
    prefill_ar_len: 128
    num_sharding: 3
publish:
  dvc: false  # in a project of your own, leave this out to have DVC version each release
