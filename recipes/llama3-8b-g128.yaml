defaults: [solver: gptq, calibration: ultrachat, _self_]

model: meta-llama/Llama-3.1-8B-Instruct
group_size: 128
validate:
  lengths: [2176, 32000]
  timeout: 600
repair:
  enabled: true
  prove: true
