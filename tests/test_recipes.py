import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir

from quantgate.api import BadInput
from quantgate.config.compose import SHIPPED, load_recipe, swept_values
from quantgate.config.suites import load_suite

from testing.editing import copy_model, edit_json
from testing.helpers import quantize

DEFAULT = "smollm2-135m-g32"


def test_a_recipe_is_read_without_importing_torch():
    program = "from quantgate.config.compose import load_recipe; load_recipe('qwen72b-nvfp4'); import sys; "
    assert subprocess.run([sys.executable, "-c", program + "sys.exit('torch' in sys.modules)"]).returncode == 0


def test_the_shipped_recipes_say_what_they_promise():
    recipes = {path.stem: load_recipe(path.stem) for path in SHIPPED.glob("*.yaml")}
    assert (recipes[DEFAULT].calibration.data, recipes[DEFAULT].output) == ("self", f"outputs/{DEFAULT}")
    assert (recipes["smollm2-135m-awq"].method, recipes["smollm2-135m-awq"].format) == ("awq", "awq")
    large = recipes["qwen72b-g32"]
    assert (large.model, large.method, large.bits, large.group_size) == ("Qwen/Qwen2.5-72B-Instruct", "gptq", 4, 32)
    assert (large.desc_act, large.damp, max(large.validate.lengths)) == (True, 0.01, 20_000)
    assert all(recipe.calibration.shuffle == (recipe.calibration.data != "self") for recipe in recipes.values())


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("group_sise=64", "Nearest: group_size"),
        ("+validate.dtype=[fp16]", "Nearest: validate.dtypes"),
        ("samples=4", "Nearest: calibration.samples"),
        ("validate=false", "is a section"),
        ("method=gtpq", "Nearest: gptq"),
        ("bits=1", "Nearest: 2"),
        ("bits=4.2", "Nearest: 4"),
        ("bits=four", "bits"),
        ("bits=null", "bits"),
        ("group_size=100", "Nearest: 128"),
        ("group_size=0", "Nearest: -1"),
        ("damp=-1", "Nearest: 0"),
        ("damp=nan", "not valid"),
        ("sym=maybe", "sym"),
        ("validate.dtypes=[fp15]", "Nearest: fp16"),
        ("validate.dtypes=[]", "nothing would be checked"),
        ("validate.tp=1,2", r"Nearest: validate.tp=\[1,2\]"),
        ("validate.tp=[0]", "Nearest: 1"),
        ("validate.tp=[[1]]", "takes int"),
        ("validate.endpoint=http://me:secret@localhost", "plain URL"),
        ("calibration=ultra", "ultrachat"),
        ("version=2", "version 2"),
        ("bits", "key=value"),
    ],
)
def test_a_mistake_is_refused_with_the_nearest_valid_choice(override, hint):
    with pytest.raises(BadInput, match=hint):
        load_recipe(DEFAULT, [override])


@pytest.mark.parametrize("path", ["~/módels/a b", "a,b[1]=2", "${HOME}/x", "123", "C:\\models\\x"])
def test_paths_are_taken_as_typed(path):
    assert load_recipe(DEFAULT, [f"model={path}"]).model == path


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [([], "gptq"), (["sym=false"], "compressed-tensors"), (["method=AWQ"], "awq"), (["method=awq", "bits=8"], "gptq")],
)
def test_the_default_format_follows_method_and_symmetry(overrides, expected):
    assert load_recipe(DEFAULT, overrides).format == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_file_can_build_on_a_shipped_one(tmp_path, encoding):
    text = f"defaults: [{DEFAULT}]\r\n\r\nbits: 8\r\nMethod: RTN\r\noutput: out/b${{bits}}\r\nvalidate:\r\n  tp: 4\r\n"
    (tmp_path / "mine.YML").write_bytes(text.encode(encoding))
    recipe = load_recipe(str(tmp_path / "mine.YML"), ["calibration=ultrachat", "calibration.samples=3"])
    assert (recipe.bits, recipe.method, recipe.group_size, recipe.validate.tp) == (8, "rtn", 32, [4])
    assert (recipe.output, recipe.calibration.split, recipe.calibration.samples) == ("out/b8", "train_sft", 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: a\nvalidate:\n  dtyeps: [fp16]", "Nearest: validate.dtypes"),
        ("model: a\nbits: 4\nbits: 8", "duplicate key"),
        ("model: a\nbits: 4\nBits: 8", "line 3: duplicate key bits"),
        ("model: a\nvalidate: {tp: 1}\nvalidate.tp: 2", "duplicate key validate.tp"),
        ("model: [a", "line 1"),
        ("model: ${nothing}", "nothing"),
        ("bits: 4", "names no model"),
        ("", "not a recipe"),
        ("a: &a [1]\nb: [" + "*a," * 20 + "]", "aliases"),
    ],
)
def test_a_bad_recipe_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(BadInput, match=cause):
        load_recipe(str(tmp_path / "bad.yaml"))


@pytest.mark.parametrize("typed", ["0123456", "1234e56", "1_000", "1.10", "12:30", "0x1f", "no", "2026-01-02"])
def test_text_in_a_recipe_a_suite_or_a_sweep_stays_as_typed(tmp_path, typed):
    (path := tmp_path / "r.yaml").write_text(
        f"model: {typed}\nrevision: {typed}\ncalibration:\n  data_files: [{typed}]\n  split: {typed}\n  seed: 7"
    )
    recipe = load_recipe(str(path))
    assert (recipe.model, recipe.revision, recipe.calibration.split, recipe.calibration.seed) == (
        typed,
        typed,
        typed,
        7,
    )
    assert recipe.calibration.data_files == [typed]
    assert load_recipe(DEFAULT, [f"calibration.data_files=[{typed},a b/*]"]).calibration.data_files == [typed, "a b/*"]
    assert swept_values("revision", f"{typed},main", 9) == [typed, "main"]
    path.write_text(f"- {{name: a, checkpoint: {typed}}}")
    assert load_suite(str(path))[1][0].arguments == ("validate", "--", typed)


def test_a_number_for_text_in_a_file_that_a_recipe_builds_on_is_refused(tmp_path):
    (tmp_path / "base.yaml").write_text("model: a/b\nrevision: 0123456")
    (tmp_path / "mine.yaml").write_text("defaults: [base]")
    with pytest.raises(BadInput, match=r"revision .* in quotes"):
        load_recipe(str(tmp_path / "mine.yaml"))


def test_a_callers_own_hydra_survives(tmp_path):
    (tmp_path / "app.yaml").write_text("answer: 42")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert load_recipe(DEFAULT).bits == 4
        assert compose("app").answer == 42


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["static_groups=false"], "vLLM.*activation order.*static_groups=true"),
        (["sym=false", "format=gptq"], "vLLM.*asymmetric"),
        (["group_size=256"], "does not divide.*Nearest: 128"),
        (["group_size=128", "validate.enabled=true", "validate.tp=[2]"], "TP=2.*no whole number of groups"),
        (["validate.enabled=true", "validate.tp=[8]"], "more ranks than the model has heads"),
        (["validate.enabled=true", "validate.prompts=none.txt"], "none.txt cannot be read"),
        (["validate.enabled=true", "validate.serve=no-such-server {checkpoint} {port}"], "not installed"),
        (["calibration.length=9999"], "Nearest: 96"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weight_is_read(qwen, tmp_path, overrides, cause):
    source = copy_model(qwen, tmp_path / "source")
    (source / "model.safetensors").write_text("unreadable")
    with pytest.raises(BadInput, match=cause):
        quantize(source, tmp_path / "run", *overrides)


def test_models_that_are_no_source_get_advice(qwen, rounded, tmp_path):
    def refusal(folder):
        with pytest.raises(BadInput) as caught:
            quantize(folder, tmp_path / "run")
        return str(caught.value)

    for file, advice in (
        ("adapter_config.json", "Merge it"),
        ("pytorch_model.bin", "pickled"),
        ("x", "holds no model"),
    ):
        (folder := tmp_path / file).mkdir()
        (folder / file).write_text("{}")
        assert advice in refusal(folder)
    assert "no folder" in refusal(tmp_path / "absent")
    assert "already quantized" in refusal(rounded)
    with edit_json(unknown := copy_model(qwen, tmp_path / "unknown")) as config:
        config["model_type"] = "a_type_of_its_own"
    assert "not supported" in refusal(unknown)
