"""A push loses nothing that the owner has written, and publishes nothing that is theirs alone."""

import hashlib
import json
import shutil

import pytest
from huggingface_hub import HfApi, ModelCard

from quantgate import api
from quantgate.publish.card import END, START, card_section

from testing.editing import copy_model, edit_json, scale_residual
from testing.helpers import QUICK_GATE, quantize, validate

REPO, SUMMARY, BF16 = "org/model", "quantgate_summary.json", "validate.dtypes=[bf16]"
CARD = b"---\nlicense: mit\ntags: [mine]\nlanguage: [de]\n---\n# My model\n\nGr\xc3\xbc\xc3\x9fe, and how to use it.\n"


@pytest.fixture(scope="module")
def judged(rounded, trained, tmp_path_factory):
    """Two runs whose checkpoints differ in their weights and their format."""
    work = tmp_path_factory.mktemp("judged")
    other = quantize(trained, work / "other", "method=rtn", "format=compressed-tensors", "validate.enabled=true", BF16)
    return validate(rounded, work / "first", BF16).folder, other.folder


@pytest.fixture
def runs(judged, tmp_path):
    return [shutil.copytree(folder, tmp_path / folder.name) for folder in judged]


def push(run, *overrides):
    return api.push(run, [f"repo={REPO}", *overrides])


def card(hub):
    return hub.files(REPO)["README.md"].decode()


def edit_on_the_hub(hub, name, content):
    files = hub.files(REPO) | {name: content}
    hub.commit(REPO, {name: content for name, content in files.items() if content is not None})


@pytest.mark.mostly_slow
@pytest.mark.parametrize("keys", [[], ["overwrite=true"]], ids=str)
def test_the_owners_card_stays_around_our_section(hub, runs, keys):
    hub.commit(REPO, {"README.md": CARD.replace(b"\n", b"\r\n")})
    assert push(runs[0], *keys).commit
    edit_on_the_hub(hub, "README.md", f"{card(hub)}\nWritten later.\n".encode())
    assert push(runs[1], *keys).commit
    text, stated = card(hub), ModelCard(card(hub)).data
    assert text.index("Grüße, and how") < text.index(START) < text.index(END) < text.index("Written later.")
    assert text.count("accepted by quantgate") == 1 and "gptq format" not in text
    assert (stated.license, stated.language, stated.tags) == (
        "mit",
        ["de"],
        ["mine", "quantgate", "compressed-tensors"],
    )
    assert "Grüße" not in (runs[1] / "report/README.md").read_text()
    assert push(runs[1]).commit == hub.refs[REPO, "main"] and card(hub) == text


@pytest.mark.slow
def test_a_checkpoints_own_card_goes_up_until_the_one_on_the_hub_is_edited(hub, editable, tmp_path):
    def push_with(text):
        (editable / "README.md").write_bytes(CARD + text)
        return push(validate(editable, tmp_path / "judged", BF16).folder)

    assert not push_with(b"First.").left_out and "First." in card(hub)
    assert push_with(b"Second.").commit and "Second." in card(hub) and "First." not in card(hub)
    edit_on_the_hub(hub, "README.md", card(hub).replace("Second.", "On the Hub.").encode())
    assert push_with(b"Third.").commit and "On the Hub." in card(hub)


def test_what_is_written_into_the_card_of_a_dry_run_goes_up(hub, runs):
    push(runs[0], "dry_run=true")
    (path := runs[0] / "report/README.md").write_text(f"{path.read_text()}\nMy remark.\n")
    assert push(runs[0]).commit and "My remark." in card(hub) and "My remark." in path.read_text()


def test_a_card_from_before_the_marks_keeps_only_the_owners_lines(hub, runs):
    push(runs[0])
    summary = json.loads(hub.files(REPO)[SUMMARY])
    del summary["card"]
    old = card_section(summary, REPO, "main", None).replace("## Recipe", "My remark.\n\n## Recipe")
    edit_on_the_hub(hub, "README.md", f"---\ntags: [quantgate, gptq]\n---\n\n{old}\n".encode())
    edit_on_the_hub(hub, SUMMARY, json.dumps(summary).encode())
    assert push(runs[1]).commit
    assert (
        ModelCard(card(hub)).text.partition(START)[0].strip() == "My remark."
        and "gptq" not in ModelCard(card(hub)).data.tags
    )


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("generation_config.json", lambda old: old.replace(b"{", b'{"top_k": 5,', 1)),
        ("config.json", lambda old: old + b"\n"),
        ("chat_template.jinja", lambda old: None),
        ("special_tokens_map.json", lambda old: b"{}"),
        ("README.md", lambda old: old.replace(b"## Recipe", b"Mine.\n\n## Recipe")),
    ],
)
def test_an_edit_on_the_hub_is_undone_only_if_asked(hub, runs, name, edit):
    push(runs[0])
    edit_on_the_hub(hub, name, edited := edit(hub.files(REPO).get(name)))
    assert name in push(runs[0]).refusal and hub.files(REPO).get(name) == edited
    assert push(runs[0], "overwrite=true").commit and hub.files(REPO).get(name) != edited


def test_a_public_repository_gets_nothing_unless_asked(hub, runs, trained, tmp_path):
    before, hub.private[REPO] = hub.commit(REPO, {}), False
    for keys in ([], ["overwrite=true"], ["branch=new"], ["pull_request=true"]):
        assert "private=false" in push(runs[0], *keys).refusal
    with pytest.raises(api.BadInput, match="private=false"):
        quantize(trained, tmp_path / "run", "validate.enabled=true", f"push.repo={REPO}")
    assert hub.refs == {(REPO, "main"): before} and not hub.large and push(runs[0], "private=false").commit


def with_private_keys(folder):
    with edit_json(folder) as config, edit_json(folder, "tokenizer_config.json") as tokenizer:
        config["_name_or_path"] = "/home/zqxuser/models/tuned"
        tokenizer |= {"token": "zqxtoken", "vocab_file": "C:\\Users\\zqxuser\\vocab.json"}
    return folder


def test_saved_paths_and_tokens_stay_on_this_machine(hub, editable, trained, tmp_path):
    assert push(validate(with_private_keys(editable), tmp_path / "judged", BF16).folder).commit
    files = hub.files(REPO)
    assert not any(b"zqx" in content for content in (*files.values(), *(body for _, _, body in hub.requests)))
    listed = json.loads(files[SUMMARY])["files"]
    assert all(hashlib.sha256(files[name]).hexdigest() == sha256 for name, sha256 in listed.items())
    assert "zqxtoken" in (editable / "tokenizer_config.json").read_text()
    assert validate(REPO, tmp_path / "again", BF16, f"validate.source={trained}").accepted
    made = quantize(with_private_keys(copy_model(trained, tmp_path / "source")), tmp_path / "run", "method=rtn")
    assert not any("zqx" in path.read_text() for path in made.weights.glob("*.json"))


@pytest.mark.slow
def test_a_checkpoint_from_the_hub_keeps_its_other_files_and_its_earlier_repairs(hub, trained, tmp_path):
    def repaired(model, name, *keys):
        return api.repair(model, [f"output={tmp_path / name}", *QUICK_GATE, "validate.dtypes=[fp16]", *keys])

    scale_residual(hot := copy_model(trained, tmp_path / "hot"), 2**14)
    assert push(repaired(hot, "first").folder).commit
    factors, said = hub.files(REPO)["quantgate_repairs.json"], card(hub).partition("## Repairs")[2].partition(END)[0]
    HfApi().upload_file(path_or_fileobj=b"notes", path_in_repo="docs/notes.txt", repo_id=REPO)
    assert not push(validate(REPO, tmp_path / "judged", "validate.dtypes=[fp16]").folder).deleted
    assert hub.files(REPO)["quantgate_repairs.json"] == factors and said in card(hub)
    again = repaired(REPO, "second", "repair.headroom=32")
    assert len(json.loads((again.weights / "quantgate_repairs.json").read_text())["repairs"]) == 2
    assert (again.weights / "docs/notes.txt").read_text() == "notes"
    assert push(again.folder).commit and said.strip() in card(hub) and card(hub).count("residual stream is scaled") == 2
