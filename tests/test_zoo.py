import pytest

from quantgate import api

from testing.faults import FAULTS
from testing.float_faults import FLOAT_FAULTS
from testing.helpers import audit_report
from testing.planting import Healthy, explaining_finding, plant

ZOO = FAULTS + FLOAT_FAULTS
# The checks that run nothing.
AUDITED = ("files", "labels", "scales", "fused", "source", "weights", "engine")


@pytest.fixture(scope="module")
def healthy(trained):
    return Healthy(trained)


@pytest.mark.parametrize("case", [case for case in ZOO if case.check in AUDITED], ids=lambda case: case.name)
def test_the_audit_alone_finds_a_fault_of_the_files(case, healthy, tmp_path):
    checkpoint, overrides, module = plant(case, healthy, tmp_path)
    report = audit_report(checkpoint, *overrides, source=healthy.folder if case.needs_source else None)
    report.verdict = "rejected" if report.rejections else "unvalidated"
    assert explaining_finding(case, module, report).severity == "reject"


@pytest.mark.mostly_slow(*{case.check: case.name for case in reversed(ZOO)}.values())
@pytest.mark.parametrize("case", ZOO, ids=lambda case: case.name)
def test_fault_is_rejected_with_its_cause_and_place(case, healthy, tmp_path):
    checkpoint, overrides, module = plant(case, healthy, tmp_path)
    lengths = "validate.lengths=[2176]" if case.name == "only on long prompts" else "validate.lengths=[900]"
    api.validate(checkpoint, [*overrides, lengths, f"output={tmp_path / 'out'}"])
    # Its figures need not be finite, and the next run on the folder reads it.
    report = api.Report.load(tmp_path / "out/report/report.json")
    assert explaining_finding(case, module, report).severity == "reject"


@pytest.mark.slow
def test_the_model_that_faults_are_planted_in_is_accepted(trained, rounded, tmp_path):
    result = api.validate(rounded, [f"validate.source={trained}", "validate.lengths=[900]", f"output={tmp_path}"])
    assert result.accepted, result.report.rejections
    assert len(result.report.cells) == 8
    assert not {"recall of an early fact", "stopping"} & {entry["what"] for entry in result.report.unchecked}


@pytest.mark.slow
@pytest.mark.parametrize("inherited", [True, False])
def test_a_partial_sum_is_blamed_on_the_source_only_if_it_overflows_there(inherited, healthy, tmp_path):
    case = next(case for case in FAULTS if case.name == "partial sums that cancel")
    checkpoint, overrides, module = plant(case, healthy, tmp_path)
    source = tmp_path / "dense" if inherited else healthy.folder
    keys = [f"validate.source={source}", "validate.lengths=[64]", "validate.answer_tokens=32", "validate.tp=[2]"]
    report = api.validate(checkpoint, [*overrides, *keys, f"output={tmp_path / 'out'}"]).report
    assert ("source model overflows there too" in explaining_finding(case, module, report).message) == inherited
