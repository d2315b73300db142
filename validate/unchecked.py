"""Lists what a verdict does not cover."""

from collections.abc import Iterator

from quantgate.checkpoint.scheme import FP8
from quantgate.core.cards import ENGINE_TITLES
from quantgate.model.storage.inventory import UNUSED
from quantgate.model.structure.skeleton import long_rope_threshold
from quantgate.report.schema import UNPROVED, Report
from quantgate.validate.checks.kernel_overflow import KernelChoice
from quantgate.validate.measure import Subject
from quantgate.validate.probes import longest
from quantgate.validate.settings import SERVING_DTYPES


def list_unchecked(subject: Subject, report: Report) -> Iterator[tuple[str, str]]:
    """Yield each thing that a finished report does not cover, with the reason."""
    settings, spec = subject.settings, subject.model.spec
    for cell in (cell for cell in report.cells if cell.server and "logprob_gap" not in cell.metrics):
        if not any(map(cell.produced, report.findings)):
            why = "it sends no logprobs that line up with the probes"
            why += ", and its first tokens show only a larger difference" * ("choice_gap" in cell.metrics)
            yield f"that {cell.server} has these very weights, on {cell.prompts} prompts", why
    if idle := report.checkpoint.get("idle_experts"):
        why = "their files were checked, and their ranges on the tokens that came nearest to choosing them"
        yield f"16-bit runs of {len(idle):,} experts that no probe chose", why
    for engine in settings.engines:
        if engine not in report.checkpoint.get("run_on", ()):
            if any(row["engine"] == engine and row["basis"] == "loader" for row in report.engines):
                why = "its loader was asked with no weights, and its arithmetic emulated; validate.serve runs it"
            elif engine in spec.known_engines:
                why = "its load rules were applied and its arithmetic emulated; validate.serve runs it"
            else:
                why = "there are no load rules for this model type, so only validate.serve can tell"
            yield f"not run on {ENGINE_TITLES[engine]}", why
    for part in (part for part in subject.model.inventory.parts if part != UNUSED):
        yield part, "only text is run; these tensors were compared with any source's"
    if not spec.family:
        why = "the model type has no entry; docs/reference/model-types.md says what one adds"
        yield "repair, padding, and splitting heads across ranks", why
    if not spec.takes_padding:
        yield "left-padded prompts", "the model takes no mask for them"
    if not spec.attentions and spec.batching.attention == "eager":
        yield "the ranges inside attention", "the model runs its own; what it gives out is checked"
    schemes = subject.model.schemes
    experts = (name for name, linear in spec.linears() if linear.expert == 0)
    if "fp16" in settings.dtypes and any(map(KernelChoice(subject.model, settings).reached, experts)):
        yield "fp16 sums inside the kernels of experts", "only those of plain linears are emulated"
    if "fp16" in settings.dtypes and schemes and "vllm" in settings.engines and settings.hardware in ("any", "sm90"):
        yield "the insides of vLLM's kernels for an H100", "Machete is not emulated"
    if "fp16" in settings.dtypes and report.proof and report.proof["status"] == UNPROVED:
        what = "the probes and those searched" if report.proof["searched"] else "the probes"
        why = "it is unproved" + ("" if settings.search else ", and validate.search=false")
        why += ", and was rejected before the search" * (settings.search and not report.proof["searched"])
        yield f"fp16 on prompts other than {what}", why
    if not subject.source:
        yield "fidelity to the source model", "no comparable validate.source was given"
    if settings.tasks and not report.tasks:
        yield "validate.tasks", "they are run only on a checkpoint that has passed all else"
    if not settings.language:
        yield "absolute limits on repetition and perplexity", "validate.language=false"
    for dtype in (dtype for dtype in SERVING_DTYPES if dtype not in settings.dtypes):
        refused = dtype in subject.model.spec.refused_dtypes
        yield dtype, "vLLM refuses this family in it" if refused else "it is not in validate.dtypes"
    if not subject.tokenizer.has_chat_template:
        yield "chat prompts", "the checkpoint has no chat template"
    yield from _unjudged_skills(subject, report)
    if (length := longest(subject.probes)) < spec.context:
        why = f"the model takes {spec.context:,}; see validate.lengths"
        yield f"sequences over {length:,} tokens", why
    if original := long_rope_threshold(spec.text_config):
        why = (
            f"vLLM takes the long ones for all tokens if it serves over {original:,}, as validate.lengths decides here"
        )
        yield f"LongRoPE's {'short' if length > original else 'long'} factors", why
    if subject.model.kv_cache:
        yield "RoPE extension, and FP8 queries", "the gate runs neither"
    else:
        yield "FP8 KV caches and RoPE extension", "the gate runs neither"
    if any(scheme.number == FP8 and scheme.block_outputs != 1 for scheme in schemes.values()):
        why = "vLLM rounds fused linears to their largest scale, and DeepGEMM blocks to a power of two"
        yield "FP8 weights that a server rounds again", why


def _unjudged_skills(subject: Subject, report: Report) -> Iterator[tuple[str, str]]:
    """These checks compare a probability with the source's, and judge nothing where the source's own is low."""
    skills, recall = {"stop_kept": "stopping"}, "recall of an early fact"
    if any(probe.fact for probe in subject.probes):
        skills["recall_kept"] = recall
    elif subject.source:
        yield recall, "the model's context, or validate.lengths, ends before the question about it"
    if any(probe.call.stop > len(probe.tokens) for probe in subject.probes):
        yield "tool calls", "the model's context ends before the probe's call does"
    elif any(probe.call for probe in subject.probes):
        skills["call_kept"] = "tool calls"
    for metric, skill in skills.items() if subject.source else ():
        if all(cell.metrics.get(metric) is None for cell in report.cells):
            yield skill, "on the probes that stayed finite, the source model does not show it either"
