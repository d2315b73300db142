"""What quantization alone did: the checkpoint in fp32, on the user's text or else on the prompts."""

from collections.abc import Iterator
from typing import Any

import torch

from quantgate.core.progress import Progress
from quantgate.model.storage.stored import StoredModel
from quantgate.report.schema import Finding
from quantgate.validate import limits
from quantgate.validate.probes import Probe
from quantgate.validate.run.references import References
from quantgate.validate.run.scores import Scored, summarize
from quantgate.validate.run.teacher_forcing import TeacherForcedBatch, run_teacher_forced
from quantgate.validate.settings import GateSettings


def quality_probes(probes: list[Probe]) -> list[Probe]:
    return [probe for probe in probes if probe.kind == "text"] or [probe for probe in probes if not probe.searched]


def score_as_served(
    model: StoredModel,
    probes: list[Probe],
    references: References,
    quantizes: frozenset[str],
    device: torch.device,
    progress: Progress,
) -> list[Scored]:
    """A pass of its own, because the fp32 reference rounds no activation and no KV cache."""
    forced = TeacherForcedBatch(probes, {})
    with progress.stage("Quality with quantized activations", model.spec.num_layers) as advance:
        runner, trace = run_teacher_forced(model, forced, device, hooks=None, after_block=advance, quantizes=quantizes)
    return [references.score(probe, [((), (runner, forced.pick(trace, probe, ())))])[0] for probe in probes]


def quality_figures(scored: list[Scored], settings: GateSettings) -> dict[str, Any]:
    return {
        "text": "your text" if settings.text else "the probes",
        "tokens": sum(len(result.positions) for result in scored),
        **{key: value for key, value in summarize(scored).items() if not key.endswith("_fp32")},
    }


def quality_findings(quality: dict[str, Any], settings: GateSettings) -> Iterator[Finding]:
    text = quality["text"]
    advice = "More bits, a smaller group_size, or method=gptq with effort=full lose less."
    for key, name, limit in (
        ("kl_source", "KL", settings.max_kl),
        ("perplexity", "perplexity", settings.max_perplexity),
    ):
        measured = quality.get(key)
        if limit is not None and not (measured is not None and measured <= limit):
            figure = "could not be measured" if measured is None else f"is {measured:.4g}"
            message = f"On {text}, the {name} {figure}; validate.max_{name.lower()} is {limit:g}."
            yield Finding(check="quality", message=message, advice=advice)
    if settings.max_kl is None and (kl := quality.get("kl_source")) is not None and not kl <= limits.WARN_SOURCE_KL:
        message = f"On {text}, the KL from the source model is {kl:.3g}, which is a noticeable loss."
        yield Finding(check="quality", severity="warn", message=message, advice=advice)
