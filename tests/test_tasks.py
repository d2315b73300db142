"""Task scores through lm-evaluation-harness, and the probe for tools."""

import json
import random
from functools import partial

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from quantgate import api
from quantgate.core.progress import Progress
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.nightly.history import Tolerances, regressions, report_figures
from quantgate.publish.public_summary import public_summary
from quantgate.validate.probes import built_in_probes
from quantgate.validate.settings import GateSettings
from quantgate.validate.tasks.backends import Continuation, Streamed
from quantgate.validate.tasks.harness import HarnessModel, Task
from quantgate.validate.tasks.kept import Kept
from quantgate.validate.tasks.recovery import recovery_findings

from testing.editing import copy_model, edit_json, edit_tensors
from testing.helpers import messages, spy, validate
from testing.ids_server import answer, serving
from testing.local_tasks import documents, write_task
from testing.tiny_types import save_random_model

BF16, RAW = "validate.dtypes=[bf16]", "validate.task_chat=false"


@pytest.mark.slow
def test_scores_are_those_of_the_harness_itself_and_reach_the_card(trained, rounded, task_file, tmp_path):
    files = [str(task_file(kind)) for kind in ("choice", "writing")]
    keys = [f"validate.tasks=[{','.join(files)}]", f"validate.source={trained}", "validate.min_recovery=0.8"]
    result = validate(rounded, tmp_path, BF16, RAW, *keys)
    assert result.accepted, messages(result.report.rejections)
    theirs = lm_eval.simple_evaluate(
        HFLM(str(trained), dtype="bfloat16", device="cpu", batch_size=8),
        tasks=files,
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )["results"]
    wanted = [theirs["next_word_choice"]["acc,none"], theirs["next_word_writing"]["exact_match,first"]]
    assert [row["source_score"] for row in result.report.tasks] == pytest.approx(wanted) and 0.3 < min(wanted) < 0.9
    api.push(tmp_path, ["repo=org/name", "dry_run=true"])
    card = (tmp_path / "report/README.md").read_text()
    assert "| `next_word_choice` | `acc` | 40 |" in card and files[0] not in card
    assert "next_word_writing" in (tmp_path / "report/report.html").read_text()
    night = report_figures(result.report)
    worse = night | {"task next_word_choice acc": 0.1}
    assert ["next_word_choice acc went" in line for line in regressions(worse, night, Tolerances())] == [True]


class Recording:
    """Answers nothing, and keeps the prompts."""

    def __init__(self):
        self.prompts = []

    def likelihoods(self, requests, advance):
        self.prompts += [(request.tokens[: -request.scored], request.tokens[-request.scored :]) for request in requests]
        return [(0.0, False)] * len(requests)

    def answers(self, requests, advance):
        self.prompts += [(request.tokens, ()) for request in requests]
        return [""] * len(requests)


@pytest.mark.parametrize("kind", ["choice", pytest.param("writing", marks=pytest.mark.slow)])
def test_a_chat_models_prompts_are_those_of_the_harness_with_its_template(trained, task_file, monkeypatch, kind):
    ours, theirs, tokenizer = Recording(), Recording(), Tokenizer(trained)
    Task(str(task_file(kind))).scores(HarnessModel(ours, tokenizer, 2048, True, Progress(visible=False), ""), 4)
    model = HFLM(str(trained), device="cpu")

    def score(requests, **options):
        theirs.prompts += [(tuple(context), tuple(ending)) for _, context, ending in requests]
        return [(0.0, False)] * len(requests)

    def write(requests):
        theirs.prompts += [(tuple(model.tok_encode(request.args[0])), ()) for request in requests]
        return [""] * len(requests)

    monkeypatch.setattr(model, "_loglikelihood_tokens", score)
    monkeypatch.setattr(model, "generate_until", write)
    options = {"task_manager": TaskManager(include_defaults=False), "apply_chat_template": True, "bootstrap_iters": 0}
    lm_eval.simple_evaluate(model, tasks=[str(task_file(kind))], limit=4, **options)
    assert ours.prompts == theirs.prompts and "<|im_start|>assistant" in tokenizer.decode(ours.prompts[0][0])


def test_the_sources_answers_are_kept_for_that_source_and_those_requests(trained, tmp_path, kept_answers):
    def asked(folder, *tokens):
        requests = [Continuation((token, 5), 1) for token in tokens]
        kept = Kept(backend := Recording(), StoredModel(folder))
        assert kept.likelihoods(requests, int) == [(0, False)] * len(tokens)
        return len(backend.prompts)

    copy = copy_model(trained, tmp_path / "copy")
    assert [asked(trained, 1, 2), asked(copy, 1, 2)] == [2, 0]
    for path in kept_answers.rglob("*.json"):
        path.write_text('{"results": [')
    assert [asked(trained, 1, 2), asked(trained, 1, 3)] == [2, 2]
    with edit_tensors(copy) as tensors:
        tensors["model.norm.weight"] *= 2
    assert asked(copy, 1, 2) == 2


@pytest.mark.slow
def test_the_sources_scores_come_from_its_server_or_from_the_last_run(
    trained, rounded, task_file, tmp_path, monkeypatch
):
    keys = [
        BF16,
        RAW,
        f"validate.tasks=[{task_file('writing')}]",
        "validate.task_limit=12",
        "validate.min_recovery=0.5",
    ]
    calls = spy(monkeypatch, Streamed, "answers")
    rows = [validate(rounded, tmp_path, *keys, f"validate.source={trained}").report.tasks for _ in range(2)]
    with serving(partial(answer, trained, "bfloat16")) as endpoint:
        keys.append(endpoint.replace("endpoint", "source_endpoint"))
        rows.append(validate(rounded, tmp_path, *keys).report.tasks)
        with pytest.raises(api.BadInput, match="compared with itself"):
            validate(rounded, tmp_path, *keys, endpoint)
    assert rows[0] == rows[1] == rows[2] and rows[0][0]["source_score"] > 0
    assert [backend.model.folder for backend, *_ in calls] == [rounded, trained, rounded, rounded]


def test_recovery_allows_for_sampling_error():
    def rejections(kept, documents):
        """Of 200 seeded runs, in which the checkpoint keeps the share `kept` of the score."""
        draw, count = random.Random(0).random, 0
        for _ in range(200):
            source = [float(draw() < 0.6) for _ in range(documents)]
            ours = [float(draw() < (kept - 0.02 if right else 0.03)) for right in source]
            found = recovery_findings({("task", "acc"): ours}, {("task", "acc"): source}, 0.9)
            count += any(finding.severity == "reject" for finding in found)
        return count

    assert rejections(0.9, 200) <= 16 and rejections(0.75, 500) >= 196


def test_a_task_that_the_source_fails_too_gives_no_verdict():
    scores = {("task", "acc"): [0.0] * 9}
    with pytest.raises(api.BadInput, match="source model scores 0"):
        list(recovery_findings(scores, scores, 0.9))
    (finding,) = recovery_findings(*[scores | {("task", "acc_norm"): [1.0] * 9}] * 2, 0.9)
    assert finding.severity == "warn" and "only the other metrics" in finding.message


@pytest.mark.parametrize(
    ("kind", "change", "says"),
    [
        ("choice", {"label": None}, "no label"),
        ("choice", {"label": 7}, "its label 7"),
        ("writing", {"word": None}, "no word"),
    ],
)
def test_a_row_without_its_label_is_refused_before_the_gate(trained, tmp_path, monkeypatch, kind, change, says):
    task, rows = write_task(tmp_path, kind), list(documents())
    rows[30] = {key: value for key, value in (rows[30] | change).items() if value is not None}
    (tmp_path / "words.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.setattr("quantgate.validate.gate.Audit", None)
    with pytest.raises(api.BadInput, match=f"document 31: .*{says}"):
        validate(trained, tmp_path / "out", f"validate.tasks=[{task}]")


@pytest.mark.parametrize(
    ("name", "old", "new", "says"),
    [("choice.yaml", "doc_to_text:", "description:", "in doc_to_text"), ("words.jsonl", "}", ",}", "JSON parse error")],
)
def test_a_broken_task_is_refused_with_its_cause(trained, tmp_path, name, old, new, says):
    task = write_task(tmp_path, "choice")
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    with pytest.raises(api.BadInput, match=says):
        validate(trained, tmp_path / "run", f"validate.tasks=[{task}]")


def test_a_checkpoint_that_loses_the_task_is_rejected(trained, task_file, tmp_path, monkeypatch):
    real, copy = Streamed.answers, copy_model(trained, tmp_path / "copy")
    monkeypatch.setattr(
        Streamed, "answers", lambda self, *asked: [text * (self.model.folder != copy) for text in real(self, *asked)]
    )
    keys = [f"validate.tasks=[{task_file('writing')}]", "validate.min_recovery=0.9", "validate.task_limit=20"]
    report = validate(copy, tmp_path / "run", BF16, RAW, f"validate.source={trained}", *keys).report
    assert [finding.check for finding in report.rejections] == ["recovery"] and report.verdict == "rejected"
    assert report.tasks[0]["documents"] == 20


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        (["validate.min_recovery=0.9"], "needs validate.tasks"),
        (["validate.tasks=[a.yaml]", "validate.min_recovery=0.9"], "needs validate.source"),
        (["validate.tasks=[a.yaml]"], "no file a.yaml"),
        pytest.param(["validate.tasks=[gsm8kk]"], "Nearest: gsm8k", marks=pytest.mark.slow),
    ],
)
def test_mistakes_are_refused_before_the_gate(trained, tmp_path, keys, says):
    with pytest.raises(api.BadInput, match=says):
        validate(trained, tmp_path, *keys)


TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools[0].function.name }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}Warm air rises, and it carries water from the sea. "
    "{{ call.function.arguments.city }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("context", [2048, 64, 8])
def test_of_a_chat_with_tools_only_the_call_and_the_answer_are_compared(editable, context):
    (editable / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    tokenizer = Tokenizer(editable)
    (probe,) = (probe for probe in built_in_probes(tokenizer, context, GateSettings()) if probe.call)
    *before_call_tokens, last = probe.scored
    compared = tokenizer.decode([probe.tokens[position + 1] for position in before_call_tokens])
    call = "Warm air rises, and it carries water from the sea. Lisbon<|im_end|>"
    assert last == len(probe.tokens) - 1
    assert compared == call if context == 2048 else call.startswith(compared)


def test_a_template_whose_start_changes_with_the_call_scores_each_position_once(editable):
    (editable / "chat_template.jinja").write_text("{{ messages | length }}" + TOOL_TEMPLATE)
    (probe,) = (probe for probe in built_in_probes(Tokenizer(editable), 2048, GateSettings()) if probe.call)
    assert probe.scored == sorted(set(probe.scored) & set(range(len(probe.tokens))))


@pytest.mark.parametrize("instructions", [0, 100])
def test_a_tool_call_past_the_context_is_listed_as_unchecked(trained, tmp_path, instructions):
    source = copy_model(trained, tmp_path / "source")
    (source / "chat_template.jinja").write_text("Use a tool. " * instructions + TOOL_TEMPLATE)
    with edit_json(source) as config:
        config["max_position_embeddings"] = 256
    report = validate(source, tmp_path / "run", BF16, f"validate.source={source}").report
    reasons = [entry["why"] for entry in report.unchecked if entry["what"] == "tool calls"]
    assert ["context ends" in reason for reason in reasons] == [True] * bool(instructions)


def test_what_the_source_cannot_do_either_is_listed_as_unchecked(tmp_path):
    source = save_random_model(tmp_path / "source", "qwen2", max_position_embeddings=256)
    (source / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    report = validate(source, tmp_path / "run", BF16, f"validate.source={source}", "validate.language=false").report
    unjudged = {entry["what"] for entry in report.unchecked if "source model does not show" in entry["why"]}
    assert unjudged == {"recall of an early fact", "stopping", "tool calls"}
    assert unjudged <= set(public_summary(report)["unchecked"])


def test_probes_too_short_for_the_fact_do_not_blame_the_source(trained, tmp_path):
    report = validate(trained, tmp_path / "run", BF16, f"validate.source={trained}", "validate.lengths=[64]").report
    (reason,) = (entry["why"] for entry in report.unchecked if entry["what"] == "recall of an early fact")
    assert "validate.lengths" in reason


def test_a_lost_token_of_a_tool_call_is_rejected(trained, tmp_path):
    def calls(folder):
        return [probe for probe in built_in_probes(Tokenizer(folder), 2048, GateSettings()) if probe.call]

    source = copy_model(trained, tmp_path / "source")
    (source / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    (probe,), tokenizer = calls(source), Tokenizer(source)
    called = tokenizer.decode([probe.tokens[position] for position in probe.call])
    assert called.startswith("Warm") and called.endswith("Lisbon<|im_end|>") and not calls(trained)
    assert validate(source, tmp_path / "run", BF16, f"validate.source={source}").accepted
    with edit_json(broken := copy_model(source, tmp_path / "broken")) as config, edit_tensors(broken) as tensors:
        head = tensors["model.embed_tokens.weight" if config["tie_word_embeddings"] else "lm_head.weight"]
        # Three twins leave the token a quarter of its probability.
        twins = [token for token in reversed(range(len(head))) if token not in probe.tokens][:3]
        head[twins] = head[tokenizer.encode(" water", False)[-1]].clone()
    report = validate(broken, tmp_path / "run", BF16, f"validate.source={source}").report
    assert report.cells[0].metrics["call_kept"] == pytest.approx(0.25, abs=0.03)
    assert "tool call goes wrong" in messages(finding for finding in report.rejections if finding.check == "tools")
