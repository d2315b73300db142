defaults: [solver: gptq, calibration: ultrachat, _self_]

model: Qwen/Qwen3.5-35B-A3B
group_size: 128
# Its exclusions, of the tower and of small linears, are the ones that both vLLM and transformers read.
format: compressed-tensors
validate:
  lengths: [2176, 20000]
  timeout: 600
repair:
  enabled: true
  prove: true
