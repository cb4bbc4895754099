# Qualcomm: 4-bit weights in blocks of 32, 16-bit activations and an 8-bit KV cache.
format_version: 1
activations: static16
kv_bits: 8
weights:
  - match: "*"
    bits: 4
    group_size: 32
  - match: "*embedding"
    bits: 8
  - match: head
    bits: 8
gates:
  max_kl: 0.25
  max_ppl_ratio: 1.25
