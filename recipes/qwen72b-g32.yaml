defaults: [solver: gptq, calibration: ultrachat, _self_]

model: Qwen/Qwen2.5-72B-Instruct
group_size: 32
validate:
  lengths: [2176, 20000]
  timeout: 600
repair:
  enabled: true
  prove: true
