"""The engines that have rules, and the versions that the rules are for. Importable without torch."""

from quantgate.model.vllm_types import vllm_table

ENGINE_TITLES = {"vllm": "vLLM", "sglang": "SGLang", "transformers": "transformers"}
# The one `validate.hardware` that is no card, so that `any` leaves it out.
CPU = "cpu"
# The values of `validate.loader` that are no path.
AUTO_LOADER, NO_LOADER = "auto", "none"


def rules_version(engine: str) -> str:
    return {"vllm": vllm_table().version, "sglang": "1.0.1", "transformers": "5.27.1"}[engine]
