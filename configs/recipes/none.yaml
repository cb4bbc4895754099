# Everything stays in float32. The gates allow for rounding error only.
format_version: 1
activations: float
weights:
  - match: "*"
    bits: float
gates:
  max_kl: 0.0001
  max_ppl_ratio: 1.001
