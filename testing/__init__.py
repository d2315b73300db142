"""What tests and benchmarks share: tiny models, planted faults, local servers and the stand-in for CUDA."""
