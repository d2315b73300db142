# A real mixture of experts that a CPU can do.
defaults: [solver: gptq, calibration: self, _self_]

model: ibm-granite/granite-3.1-1b-a400m-instruct
group_size: 64
effort: fast
format: compressed-tensors
# Room for all weights in fp32, which a CPU decodes with several times as fast.
cache_gib: 6
calibration:
  samples: 64
  length: 128
