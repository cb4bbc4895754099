# OpenVINO: 4-bit weights in groups of 32. Activations stay in float.
format_version: 1
activations: float
weights:
  - match: "*"
    bits: 4
    group_size: 32
gates:
  max_kl: 0.25
  max_ppl_ratio: 1.25
