"""Installs the official vLLM, less all that needs a GPU, beside the CPU torch of the Python that runs this.

It can load a model on the meta device, and can serve none. The argument is its version.
"""

import re
import subprocess
import sys
from importlib import invalidate_caches, metadata

# What the dry load fakes, and what only a server needs.
LEFT_OUT = re.compile(
    r"torch|nvidia|flashinfer|humming|quack|tilelang|apache-tvm|tokenspeed|PyNv|nvtx|fastsafetensors|instanttensor"
    r"|xgrammar|opentelemetry|mcp|ninja|model-hosting"
)


def pip_install(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *arguments], check=True)


def main(version):
    pip_install("--no-deps", f"vllm=={version}")
    invalidate_caches()
    needs = [need for need in metadata.requires("vllm") if not LEFT_OUT.match(need) and "extra ==" not in need]
    pip_install("--no-warn-conflicts", f"torch=={metadata.version('torch')}", *needs)


if __name__ == "__main__":
    main(sys.argv[1])
