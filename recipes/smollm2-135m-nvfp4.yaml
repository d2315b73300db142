defaults: [smollm2-135m-g32, _self_]

scheme: NVFP4
kv_cache: fp8
