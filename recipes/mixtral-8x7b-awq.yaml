defaults: [solver: awq, calibration: ultrachat, _self_]

model: mistralai/Mixtral-8x7B-Instruct-v0.1
group_size: 128
validate:
  lengths: [2176, 20000]
  timeout: 600
repair:
  enabled: true
  prove: true
