# 4-bit weights in groups of 32, and dynamic 8-bit activations. The last rule that matches a layer wins.
format_version: 1
activations: dynamic8
weights:
  - match: "*"
    bits: 4
    group_size: 32
gates:
  max_kl: 0.25
  max_ppl_ratio: 1.25
