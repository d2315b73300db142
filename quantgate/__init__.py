"""Quantize a language model and gate the result. The public interface is `quantgate.api`."""

__version__ = "0.1.0"
