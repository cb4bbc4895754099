# The Qualcomm chips that ExecuTorch compiles for, and what each generation of their NPU (HTP) allows.
#
# shard_budget_mb is the most weight that one shard may hold. Qualcomm publishes no such limit, and these figures were
# not measured on devices: they are cautious choices under the NPU's 32-bit address space. A target can override it.
format_version: 1
architectures:
  68: {shard_budget_mb: 500, features: []}
  69: {shard_budget_mb: 500, features: [block_quantization, fp16]}
  73: &v73 {shard_budget_mb: 1000, features: [block_quantization, fp16, kv16, weight_sharing]}
  75: *v73
  79: *v73
  81: *v73
socs:
  SM8350: {architecture: 68, product: Snapdragon 888}
  SM8450: {architecture: 69, product: Snapdragon 8 Gen 1}
  SM8475: {architecture: 69, product: Snapdragon 8+ Gen 1}
  SM8550: {architecture: 73, product: Snapdragon 8 Gen 2}
  SM8650: {architecture: 75, product: Snapdragon 8 Gen 3}
  SM8750: {architecture: 79, product: Snapdragon 8 Elite}
  SM8845: {architecture: 81}
  SM8850: {architecture: 81, product: Snapdragon 8 Elite Gen 5}
  SC8380XP: {architecture: 73, product: Snapdragon X Elite}
  QCM6490: {architecture: 68}
  QCS9100: {architecture: 73}
  SA8255: {architecture: 73}
  SA8295: {architecture: 68}
  SA8797: {architecture: 81}
  SAR2230P: {architecture: 81}
  SSG2115P: {architecture: 73}
  SSG2125P: {architecture: 73}
  SW6100: {architecture: 81}
  SXR1230P: {architecture: 73}
  SXR2230P: {architecture: 69}
  SXR2330P: {architecture: 79}
