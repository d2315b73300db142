# 29,568 channels do not split into groups of 128 on several ranks, so the repair pads them to 29,696.
defaults: [qwen72b-g32, _self_]

group_size: 128
validate:
  tp: [1, 2, 4, 8]
