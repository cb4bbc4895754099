# Qualcomm: 4-bit weights with one scale for each output channel, 16-bit activations and an 8-bit KV cache.
format_version: 1
activations: static16
kv_bits: 8
weights:
  - match: "*"
    bits: 4
  - match: "*embedding"
    bits: 8
  - match: head
    bits: 8
gates:
  max_kl: 0.5
  max_ppl_ratio: 1.6
