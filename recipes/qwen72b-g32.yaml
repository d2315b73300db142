defaults: [solver: gptq, calibration: ultrachat, _self_]

model: Qwen/Qwen2.5-72B-Instruct
group_size: 32
validate:
  lengths: [2176, 20000]
  timeout: 600
repair:
  enabled: true
  prove: true
  # People serve it on up to eight cards, where 29,568 channels are no whole groups. They are padded to 29,696.
  pad_tp: [4, 8]
