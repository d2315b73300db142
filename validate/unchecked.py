"""What a verdict does not cover."""

from quantgate.checkpoint.scheme import FP8
from quantgate.core.cards import ENGINE_TITLES
from quantgate.model.storage.inventory import UNUSED
from quantgate.model.structure.skeleton import long_rope_threshold
from quantgate.report.schema import UNPROVED
from quantgate.validate.checks.kernel_overflow import KernelChoice
from quantgate.validate.matrix import Matrix
from quantgate.validate.probes import longest
from quantgate.validate.settings import SERVING_DTYPES


def list_unchecked(matrix: Matrix) -> None:
    settings, report, spec = matrix.settings, matrix.report, matrix.model.spec
    for engine in settings.engines:
        if engine not in report.checkpoint.get("run_on", ()):
            if any(row["engine"] == engine and row["basis"] == "loader" for row in report.engines):
                why = "its loader was asked with no weights, and its arithmetic emulated; validate.serve runs it"
            elif engine in spec.known_engines:
                why = "its load rules were applied and its arithmetic emulated; validate.serve runs it"
            else:
                why = "there are no load rules for this model type, so only validate.serve can tell"
            report.leave_unchecked(f"not run on {ENGINE_TITLES[engine]}", why)
    for part in (part for part in matrix.model.inventory.parts if part != UNUSED):
        report.leave_unchecked(part, "only text is run; these tensors were compared with any source's")
    if not spec.family:
        why = "the model type has no entry; docs/families.md says what one adds"
        report.leave_unchecked("repair, padding, and splitting heads across ranks", why)
    if not spec.takes_padding:
        report.leave_unchecked("left-padded prompts", "the model takes no mask for them")
    if not spec.attentions and spec.batching.attention == "eager":
        report.leave_unchecked("the ranges inside attention", "the model runs its own; what it gives out is checked")
    schemes = matrix.model.schemes
    experts = (name for name, linear in spec.linears() if linear.expert == 0)
    if "fp16" in settings.dtypes and any(map(KernelChoice(matrix.model, settings).reached, experts)):
        report.leave_unchecked("fp16 sums inside the kernels of experts", "only those of plain linears are emulated")
    if "fp16" in settings.dtypes and schemes and "vllm" in settings.engines and settings.hardware in ("any", "sm90"):
        report.leave_unchecked("the insides of vLLM's kernels for an H100", "Machete is not emulated")
    if "fp16" in settings.dtypes and report.proof and report.proof["status"] == UNPROVED:
        what = "the probes and those searched" if report.proof["searched"] else "the probes"
        why = "it is unproved" + ("" if settings.search else ", and validate.search=false")
        report.leave_unchecked(f"fp16 on prompts other than {what}", why)
    if not matrix.source:
        report.leave_unchecked("fidelity to the source model", "no comparable validate.source was given")
    if settings.tasks and not report.tasks:
        report.leave_unchecked("validate.tasks", "they are run only on a checkpoint that has passed all else")
    if not settings.language:
        report.leave_unchecked("absolute limits on repetition and perplexity", "validate.language=false")
    for dtype in (dtype for dtype in SERVING_DTYPES if dtype not in settings.dtypes):
        refused = dtype in matrix.model.spec.refused_dtypes
        report.leave_unchecked(dtype, "vLLM refuses this family in it" if refused else "it is not in validate.dtypes")
    if not matrix.tokenizer.has_chat_template:
        report.leave_unchecked("chat prompts", "the checkpoint has no chat template")
    _list_unjudged_skills(matrix)
    if (length := longest(matrix.probes)) < spec.context:
        why = f"the model takes {spec.context:,}; see validate.lengths"
        report.leave_unchecked(f"sequences over {length:,} tokens", why)
    if original := long_rope_threshold(spec.text_config):
        why = (
            f"vLLM takes the long ones for all tokens if it serves over {original:,}, as validate.lengths decides here"
        )
        report.leave_unchecked(f"LongRoPE's {'short' if length > original else 'long'} factors", why)
    if matrix.model.kv_cache:
        report.leave_unchecked("RoPE extension, and FP8 queries", "the gate runs neither")
    else:
        report.leave_unchecked("FP8 KV caches and RoPE extension", "the gate runs neither")
    if any(scheme.number == FP8 and scheme.block_outputs != 1 for scheme in schemes.values()):
        why = "vLLM rounds fused linears to their largest scale, and DeepGEMM blocks to a power of two"
        report.leave_unchecked("FP8 weights that a server rounds again", why)


def _list_unjudged_skills(matrix: Matrix) -> None:
    """These checks compare a probability with the source's, and judge nothing where the source's own is low."""
    report, skills, recall = matrix.report, {"stop_kept": "stopping"}, "recall of an early fact"
    if any(probe.fact for probe in matrix.probes):
        skills["recall_kept"] = recall
    elif matrix.source:
        report.leave_unchecked(recall, "the model's context, or validate.lengths, ends before the question about it")
    if any(probe.call.stop > len(probe.tokens) for probe in matrix.probes):
        report.leave_unchecked("tool calls", "the model's context ends before the probe's call does")
    elif any(probe.call for probe in matrix.probes):
        skills["call_kept"] = "tool calls"
    for figure, skill in skills.items() if matrix.source else ():
        if all(cell.metrics.get(figure) is None for cell in report.cells):
            report.leave_unchecked(skill, "on the probes that stayed finite, the source model does not show it either")
