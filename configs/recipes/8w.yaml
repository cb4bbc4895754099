# OpenVINO: 8-bit weights with one scale for each output channel. Activations stay in float.
format_version: 1
activations: float
weights:
  - match: "*"
    bits: 8
gates:
  max_kl: 0.04
  max_ppl_ratio: 1.05
