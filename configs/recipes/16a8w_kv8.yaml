# Qualcomm: 16a8w with an 8-bit KV cache, which is half the size and runs on every SoC.
format_version: 1
activations: static16
kv_bits: 8
weights:
  - match: "*"
    bits: 8
gates:
  max_kl: 0.05
  max_ppl_ratio: 1.05
