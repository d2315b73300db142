import pytest

from testing.editing import copy_model, scale_residual
from testing.helpers import quantize
from testing.real_models import download


@pytest.mark.slow
def test_smollm2_with_a_fourfold_residual_fails_in_fp16_alone(tmp_path):
    scale_residual(source := copy_model(download(), tmp_path / "x4"), 4)
    gate = ("validate.enabled=true", "validate.tp=[1,2]", "validate.lengths=[64]", "validate.search=false")
    result = quantize(source, tmp_path / "run", "method=rtn", *gate)
    assert result.verdict == "rejected" and not (tmp_path / "run/checkpoint").exists()
    assert [cell.passed for cell in result.report.cells] == [cell.dtype == "bf16" for cell in result.report.cells]
    assert len(result.report.cells) == 8
    overflows = [finding for finding in result.report.rejections if finding.check == "overflow"]
    assert {finding.module for finding in overflows} == {"model.layers.11.mlp.down_proj"}
    assert "The source model overflows there too" in overflows[0].message
