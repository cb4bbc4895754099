# Qualcomm: 8-bit weights with one scale for each output channel; 16-bit activations and KV cache.
format_version: 1
activations: static16
kv_bits: 16
weights:
  - match: "*"
    bits: 8
gates:
  max_kl: 0.01
  max_ppl_ratio: 1.02
