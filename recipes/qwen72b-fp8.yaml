# FP8 loses so little that the refit is not worth its time.
defaults: [qwen72b-g32, _self_]

scheme: FP8_DYNAMIC
effort: fast
