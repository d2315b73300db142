"""Runs a checkpoint in each dtype at each TP, on any servers and in fp32, and scores it. Nothing is judged here."""

from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from quantgate.checkpoint.locate import Location
from quantgate.core.device import release_memory
from quantgate.core.progress import Advance
from quantgate.engines.serving import Mode, serving_modes, source_refusal
from quantgate.evaluate.decoding import Outcome, generate
from quantgate.evaluate.scoring import Scored
from quantgate.evaluate.teacher_forcing import Answer, TeacherForcedBatch, View, teacher_force
from quantgate.model.run.quantizers import input_quantizer
from quantgate.model.run.residency import cache_bytes
from quantgate.model.run.runner import Runner
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.model.structure.spec import DTYPES
from quantgate.validate.checks.saturation import Saturation, measure_saturation
from quantgate.validate.probes import Probe
from quantgate.validate.run.cells import CellRuns, RunContext, Serving, run_cells
from quantgate.validate.run.references import References, run_references
from quantgate.validate.server.checks import choice_gaps, opened_texts, openings
from quantgate.validate.server.client import Reply
from quantgate.validate.server.sessions import Servers, Session
from quantgate.validate.settings import GateSettings

MAX_REFERENCE_ANSWERS = 4


@dataclass(frozen=True, kw_only=True)
class Subject:
    """Holds a checkpoint that can be run, with the probes to run and the source to compare it with."""

    checkpoint: Location
    model: StoredModel
    source: StoredModel | None
    # The relative error of the weights that their schemes predict.
    predicted_error: float = 0
    probes: list[Probe]
    settings: GateSettings
    context: RunContext

    @property
    def tokenizer(self) -> Tokenizer:
        return self.model.tokenizer

    @property
    def answered(self) -> list[Probe]:
        return [probe for probe in self.probes if probe.answer_tokens]

    @property
    def modes(self) -> list[Mode]:
        return serving_modes(self.model, self.settings.engines, self.settings.cards)

    def tokens_of(self, reply: Reply) -> Answer:
        return reply.answer(self.tokenizer, self.model.spec.vocabulary)


class ScoredSession(NamedTuple):
    session: Session
    # Each of its replies, with what the references make of it.
    replies: list[tuple[Reply, Scored[Probe]]]
    # How far each of its first tokens lies below the checkpoint's own choice.
    choice_gaps: list[float]


class Measurements(NamedTuple):
    cells: CellRuns
    # By cell, the probes that stayed finite.
    scored: dict[Serving, list[Scored[Probe]]]
    sessions: list[ScoredSession]
    references: References
    # None unless the checkpoint quantizes activations or its KV cache.
    saturation: Saturation | None
    # The checkpoint in fp32, on the user's text or else on the prompts.
    quality: list[Scored[Probe]]


def measure(
    subject: Subject,
    servers: Servers,
    given: Any,
    on_outcomes: Callable[[Serving, list[Outcome]], None],
    wanted_headroom: float = 0,
) -> Measurements:
    """Run and score everything. Kernels' sums are kept wherever they leave less than `wanted_headroom`."""
    model, settings, context, tokenizer = subject.model, subject.settings, subject.context, subject.tokenizer
    texts = opened_texts(subject.answered, tokenizer, model.spec.context) if settings.serve or settings.endpoint else []
    refusal = partial(source_refusal, model.spec, "vllm")
    sessions = list(servers.sessions(subject.answered, openings(texts, tokenizer), refusal))
    cells = run_cells(model, subject.answered, subject.modes, settings, context, given, on_outcomes)
    answers: dict[str, list[Answer]] = defaultdict(list)
    for of_cell in cells.outcomes.values():
        for probe, outcome in zip(subject.answered, of_cell, strict=True):
            answers[probe.name].append(tuple(outcome.answer))
    for reply in (reply for session in sessions for reply in session.replies):
        answers[reply.probe.name].append(subject.tokens_of(reply))
    opened = texts if any(session.first_choices for session in sessions) else []
    forced = TeacherForcedBatch(list(dict.fromkeys(subject.probes + opened)), answers)
    device, progress, quantizes = context.device, context.progress, subject.modes[0].quantizes
    references = run_references(model, subject.source, forced, settings, wanted_headroom, device, progress)
    saturation = measure_saturation(model, references, quantizes) if quantizes else None
    with progress.stage("Judging", len(subject.probes) + len(sessions)) as advance:
        by_cell, in_fp32 = _score_cells(subject, cells.outcomes, references, advance)
        served = [_score_session(subject, session, references, advance) for session in sessions]
    return Measurements(cells, by_cell, served, references, saturation, _score_quality(subject, in_fp32, references))


def _score_cells(
    subject: Subject, outcomes: dict[Serving, list[Outcome]], references: References, advance: Advance
) -> tuple[dict[Serving, list[Scored[Probe]]], list[Scored[Probe]]]:
    """Score each cell's probes that stayed finite, and every prompt under the checkpoint in fp32."""
    model, device = subject.model, subject.context.device
    # Only their heads are used, and few heads have quantized inputs.
    has_rounded_head = bool(input_quantizer(model, model.spec.head))
    runner = cache(lambda dtype, quantizes: Runner(model, DTYPES[dtype], device, quantizes=quantizes))
    runners = {cell: runner(cell.dtype, cell.mode.quantizes if has_rounded_head else frozenset()) for cell in outcomes}
    by_probe = {cell: dict(zip(subject.answered, of_cell, strict=True)) for cell, of_cell in outcomes.items()}
    by_cell: dict[Serving, list[Scored[Probe]]] = {cell: [] for cell in outcomes}
    in_fp32 = []
    for probe in subject.probes:
        finite = {cell: found[probe] for cell, found in by_probe.items() if probe in found and not found[probe].fault}
        cases = [(tuple(outcome.answer), View(runners[cell], outcome.states)) for cell, outcome in finite.items()]
        *scored, plain = references.score(probe, [*cases, ((), None)])
        for cell, result in zip(finite, scored, strict=True):
            by_cell[cell].append(result)
        references.note_head_peaks([*scored, plain])
        in_fp32.append(plain)
        # Small readings that outlive large logits fragment the heap.
        release_memory()
        advance(1)
    return by_cell, in_fp32


def _score_session(subject: Subject, session: Session, references: References, advance: Advance) -> ScoredSession:
    keys = [(reply.probe, subject.tokens_of(reply)) for reply in session.replies]
    scored = {(probe, answer): references.score(probe, [(answer, None)])[0] for probe, answer in dict.fromkeys(keys)}
    references.note_head_peaks(scored.values())
    replies = [(reply, scored[key]) for reply, key in zip(session.replies, keys, strict=True)]
    gaps = list(choice_gaps(session.first_choices, references, subject.tokenizer))
    advance(1)
    return ScoredSession(session, replies, gaps)


def _score_quality(subject: Subject, in_fp32: list[Scored[Probe]], references: References) -> list[Scored[Probe]]:
    """Quantized activations get a pass of their own, since the fp32 reference rounds none."""
    probes = [probe for probe in subject.probes if probe.kind == "text"]
    probes = probes or [probe for probe in subject.probes if not probe.searched]
    if not (quantizes := subject.modes[0].quantizes):
        return [result for result in in_fp32 if result.sequence in probes]
    runner = Runner(subject.model, torch.float32, subject.context.device, quantizes=quantizes)
    with subject.context.progress.stage("Quality with quantized activations", runner.spec.num_layers) as advance:
        run = teacher_force(runner, TeacherForcedBatch(probes, {}), advance)
    return [references.score(probe, [((), run.view(probe))])[0] for probe in probes]


def reference_answers(subject: Subject, failed: Container[str]) -> dict[str, str]:
    """Return what the source, or else the checkpoint in fp32, says to the first few of the named probes."""
    probes = [probe for probe in subject.answered if probe.name in failed][:MAX_REFERENCE_ANSWERS]
    reference, context, tokenizer = subject.source or subject.model, subject.context, subject.tokenizer
    # An illustration is not worth reading a large model from disk for every token.
    room = cache_bytes(context.device, context.cache_gib)
    if not probes or 4 * reference.spec.weight_count > room:
        return {}
    with context.progress.stage("Reference answers", 1) as advance:
        found = generate(reference, probes, tokenizer.stop_tokens, torch.float32, context.device, room, advance=advance)
    return {probe.name: tokenizer.decode(outcome.answer) for probe, outcome in zip(probes, found, strict=True)}
