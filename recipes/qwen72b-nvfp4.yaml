# Cards before Blackwell run it weight-only, and the gate runs it both ways.
defaults: [qwen72b-g32, _self_]

scheme: NVFP4
