"""quantgate's part of the model card, written from the public summary alone."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from quantgate.engines.versions import ENGINE_TITLES
from quantgate.publish.public_summary import SUMMARY_FILE
from quantgate.report.summary import figure

CARD_FILE = "README.md"
LICENCE_KEYS = ("license", "license_name", "license_link")
ENGINE_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
COMMANDS = {
    "vllm": "vllm serve {repo} --dtype {dtype} --tensor-parallel-size {tp} --revision {branch}",
    "sglang": "python -m sglang.launch_server --model-path {repo} --dtype {dtype} --tp {tp} --revision {branch}",
    "transformers": "transformers serve {repo}@{branch} --dtype {dtype}",
}


def card_metadata(summary: dict[str, Any], base_model: str | None, licence: dict[str, str]) -> dict[str, Any]:
    formats = sorted({scheme["format"] for scheme in summary["schemes"]})
    # The Hub offers code for the library that is named here, so it must be one that reads the weights rightly.
    loading = {row["engine"] for row in summary["engines"] if row["loads"] == "yes"}
    library = next((name for name in ("transformers", "vllm") if name in loading), None)
    metadata: dict[str, Any] = {"library_name": library} if library else {}
    metadata |= {"pipeline_tag": "text-generation", "tags": ["quantgate", *formats]}
    if base_model:
        metadata |= {"base_model": base_model} | ({"base_model_relation": "quantized"} if formats else {})
    return metadata | licence


def card_section(summary: dict[str, Any], repo: str, branch: str, base_model: str | None) -> str:
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["figure"] = figure
    return environment.from_string(Path(__file__).with_name("card.md").read_text(encoding="utf-8")).render(
        summary=summary,
        repo=repo,
        base_model=base_model,
        command=_serving_command(summary, repo, branch),
        titles=ENGINE_TITLES,
        summary_file=SUMMARY_FILE,
    )


def _serving_command(summary: dict[str, Any], repo: str, branch: str) -> str | None:
    """For an engine that it was validated for, at the least TP that passed and that the engine loads."""
    gate = summary["gate"]
    dtype = next(name for dtype, name in ENGINE_DTYPES.items() if dtype in gate["dtypes"])
    for row in summary["engines"]:
        takes_tp = row["tp"] == 1 or "{tp}" in COMMANDS[row["engine"]]
        if row["engine"] in gate["engines"] and row["tp"] in gate["tp"] and row["loads"] == "yes" and takes_tp:
            command = COMMANDS[row["engine"]].format(repo=repo, dtype=dtype, tp=row["tp"], branch=branch)
            return command.removesuffix(" --revision main").replace("@main ", " ")
    return None
