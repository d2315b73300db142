"""The engines that have rules, and the version the rules were read from. Importable without torch."""

ENGINE_VERSIONS = {"vllm": "0.35.0", "sglang": "1.0.1", "transformers": "5.27.1"}
ENGINE_TITLES = {"vllm": "vLLM", "sglang": "SGLang", "transformers": "transformers"}
# The one `validate.hardware` that is no card, so that `any` leaves it out.
CPU = "cpu"
