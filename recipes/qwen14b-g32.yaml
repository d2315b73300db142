defaults: [qwen72b-g32, _self_]

model: Qwen/Qwen2.5-14B-Instruct
