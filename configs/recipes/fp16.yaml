# Qualcomm: weights and activations in float16. Inputs, outputs and the KV cache are float32.
format_version: 1
activations: float16
weights:
  - match: "*"
    bits: float
gates:
  max_kl: 0.005
  max_ppl_ratio: 1.01
