# 8-bit weights with one scale for each output channel, and dynamic 8-bit activations.
format_version: 1
activations: dynamic8
weights:
  - match: "*"
    bits: 8
gates:
  max_kl: 0.04
  max_ppl_ratio: 1.05
