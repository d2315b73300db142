"""Builds the engine table, which says for each engine and TP whether it loads a checkpoint, and on what basis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from quantgate.core.cards import ENGINE_TITLES
from quantgate.engines.loader.asking import LoaderFault, LoaderReply
from quantgate.engines.rules import Load, Objection, objections_by_tp
from quantgate.model.structure.vllm_types import vllm_table
from quantgate.report.schema import EngineRow

NOT_ASKED = LoaderReply(silence="it was not asked")


@dataclass(frozen=True, kw_only=True)
class TableRow:
    engine: str
    version: str
    tp: int
    objections: list[Objection]
    # Why the rules cannot say yes.
    gap: str | None = None
    # Either "loader" or "rules", and a clause for people on how that came about.
    basis: str = "rules"
    note: str | None = None

    @property
    def loads(self) -> str:
        if any(found.decisive or (found.is_inherited and found.about_shape) for found in self.objections):
            return "no"
        return "unknown" if self.gap else "doubtful" if self.objections else "yes"

    def message(self, objection: Objection) -> str:
        return f"{ENGINE_TITLES[self.engine]} {self.version} at TP={self.tp}: {objection.reason}."

    def to_json(self) -> EngineRow:
        reasons = [str(self.gap)] * (self.loads == "unknown") + [objection.reason for objection in self.objections]
        return EngineRow(
            engine=self.engine,
            version=self.version,
            tp=self.tp,
            loads=self.loads,
            reasons=reasons,
            basis=self.basis,
            note=self.note,
        )


def engine_table(load: Load, tps: Sequence[int], reply: LoaderReply = NOT_ASKED) -> list[TableRow]:
    """Return the rows of all engines. `reply` is that of vLLM's loader."""
    return [row for engine in ENGINE_TITLES for row in engine_rows(load, engine, tps, reply)]


def engine_rows(load: Load, engine: str, tps: Sequence[int], reply: LoaderReply = NOT_ASKED) -> Iterator[TableRow]:
    for tp, found in objections_by_tp(load, engine, tps).items():
        row = TableRow(
            engine=engine, version=rules_version(engine), tp=tp, objections=found, gap=_gap(load, engine, tp)
        )
        yield _with_reply(row, reply) if engine == "vllm" else row


def _gap(load: Load, engine: str, tp: int) -> str | None:
    if engine not in load.spec.known_engines:
        return "quantgate has no rules for this model type"
    if engine == "transformers" and tp > 1 and not load.spec.text_config.base_model_tp_plan:
        return "it has no plan for splitting this model type"
    return None


def _with_reply(row: TableRow, reply: LoaderReply) -> TableRow:
    """The loader's answer beats the rules, but for those about what comes after loading."""
    if not (answer := reply.by_tp.get(row.tp)):
        return replace(row, note=f"its loader was not asked: {reply.silence or 'this TP is not among those wanted'}")
    if answer.doubt:
        return replace(row, note=f"the loader of vLLM {reply.version} cannot tell: {answer.doubt}")
    note = f"its own loader was asked, as {reply.card} and with no weights"
    if reply.version.partition("+")[0] != row.version:
        note += f"; quantgate's way of asking was made for {row.version}"
    # Where the rules agree, they know the cause and the cure.
    causes = [found for found in row.objections if found.decisive and not found.past_loading and answer.faults]
    later = [found for found in row.objections if found.past_loading]
    faults = [_objection(fault, causes[0] if causes else None) for fault in answer.faults]
    return replace(row, version=reply.version, objections=causes + faults + later, gap=None, basis="loader", note=note)


def _objection(fault: LoaderFault, cause: Objection | None) -> Objection:
    if cause:
        return replace(cause, reason=fault.reason, module=fault.module or cause.module)
    cure = "use another group_size or validate.tp" if fault.about_shape else "use another format, or modules.skip"
    return Objection(
        reason=fault.reason, cure=cure, module=fault.module, decisive=not fault.is_weak, about_shape=fault.about_shape
    )


def rules_version(engine: str) -> str:
    return {"vllm": vllm_table().version, "sglang": "1.0.1", "transformers": "5.27.1"}[engine]
