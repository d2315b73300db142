data: HuggingFaceH4/ultrachat_200k
split: train_sft
shuffle: true
samples: 256
length: 2048
