# Qualcomm: 8 bits throughout. Few language models survive fixed 8-bit activations; the gates tell.
format_version: 1
activations: static8
weights:
  - match: "*"
    bits: 8
gates:
  max_kl: 0.3
  max_ppl_ratio: 1.35
