defaults: [solver: gptq, calibration: self, _self_]

model: HuggingFaceTB/SmolLM2-135M-Instruct
group_size: 32
