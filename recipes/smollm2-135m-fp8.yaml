defaults: [smollm2-135m-g32, _self_]

scheme: FP8_DYNAMIC
effort: fast
