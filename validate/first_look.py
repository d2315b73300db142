"""Runs the short prompts once, with no answers, to find in seconds what the cells would find in minutes."""

from collections.abc import Iterator
from dataclasses import replace

from quantgate.evaluate.decoding import Outcome, generate
from quantgate.evaluate.teacher_forcing import TeacherForcedBatch, View
from quantgate.model.run.runner import Runner
from quantgate.model.structure.spec import DTYPES
from quantgate.report.schema import Finding
from quantgate.validate.checks.cell import fault_findings
from quantgate.validate.judge import cell_checks, judge_ranges, with_blame
from quantgate.validate.measure import Subject
from quantgate.validate.run.cells import Serving
from quantgate.validate.run.references import run_references


class FirstLook:
    """Rejects only what the whole gate would reject, and can accept nothing."""

    def __init__(self, subject: Subject) -> None:
        self._model, self._context, self._mode = subject.model, subject.context, subject.modes[0]
        self._whole = [probe for probe in subject.answered if probe.kind == "short"]
        self._probes = [replace(probe, answer_tokens=1) for probe in self._whole]
        self._outcomes: dict[str, list[Outcome]] = {}

    def overflows(self, dtype: str) -> list[Finding]:
        cases = zip(self._probes, self._run(dtype), strict=True)
        return [replace(finding, dtype=dtype) for finding in fault_findings(cases, self._model.tokenizer)]

    def _run(self, dtype: str) -> list[Outcome]:
        if dtype not in self._outcomes:
            model, device, quantizes = self._model, self._context.device, self._mode.quantizes
            with self._context.progress.stage(f"A first look in {dtype}", 1) as advance:
                self._outcomes[dtype] = generate(
                    model, self._probes, frozenset(), DTYPES[dtype], device, 0, advance=advance, quantizes=quantizes
                )
        return self._outcomes[dtype]

    def against_references(self, subject: Subject) -> Iterator[list[Finding]]:
        """Yield the findings of each further step, for a checkpoint that stays finite. `subject` is fully audited."""
        settings, device, progress = subject.settings, subject.context.device, subject.context.progress
        forced = TeacherForcedBatch(self._probes, {})
        references = run_references(subject.model, subject.source, forced, settings, 0, device, progress)
        yield list(judge_ranges(subject, references))
        prompt_tokens = sum(len(probe.scored) for probe in self._whole)
        share = prompt_tokens / (prompt_tokens + sum(probe.answer_tokens for probe in self._whole))
        checks = replace(cell_checks(subject, self._mode), share=share)
        for dtype in settings.dtypes:
            runner = Runner(subject.model, DTYPES[dtype], device, quantizes=self._mode.quantizes)
            scored = [
                references.score(probe, [((), View(runner, outcome.states))])[0]
                for probe, outcome in zip(self._probes, self._run(dtype), strict=True)
            ]
            findings = list(checks.logits(scored)) or list(checks.divergence(scored))
            findings = with_blame(findings, subject, references, Serving(dtype, 1, self._mode), "short")
            # Only these two depend on the dtype.
            yield [replace(one, dtype=dtype) if one.check in ("overflow", "drift") else one for one in findings]
