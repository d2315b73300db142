# The best mix of bits that one card of 48 GB serves with a context of 32k. The L40S has the least room of them.
defaults: [qwen72b-g32, _self_]

effort: max
kv_cache: fp8
fit:
  card: l40s
  context: 32768
validate:
  tp: [1]
repair:
  pad_tp: []
