# For a model that is traced from transformers, add --set name=gpt2 --set model.source=openai-community/gpt2
name: smollm2-135m-paged
model:
  source: HuggingFaceTB/SmolLM2-135M-Instruct
targets:
  cpu:
    backend: xnnpack
    quantization: 8da4w
    attention: paged
    max_sequences: 8
    kv_pool_tokens: 4096
  openvino:  # the bundle is also a model folder for OpenVINO GenAI
    backend: openvino
    quantization: 4w
    attention: paged
publish:
  dvc: false  # in a project of your own, leave this out to have DVC version each release
