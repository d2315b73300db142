"""Data is read as its owner meant it, and whatever does not reach the model is reported."""

import bz2
import gzip
import json
import lzma
import tracemalloc
from itertools import islice

import pyarrow
import pytest
from datasets import Dataset, DatasetDict
from tokenizers import processors

from quantgate.api import BadInput
from quantgate.calibrate.data import load_samples
from quantgate.calibrate.settings import CalibrationSettings
from quantgate.core.progress import Progress
from quantgate.core.records import read_documents
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer
from quantgate.validate.probes import user_probes
from quantgate.validate.settings import GateSettings

from testing.editing import copy_model
from testing.helpers import FIXTURES, messages, quantize
from testing.tiny_types import make_tokenizer, save_random_model

DATA = FIXTURES / "data"
SYSTEM, USER, ANSWER = (
    {"role": role, "content": text} for role, text in (("system", "S"), ("user", "Q"), ("assistant", "A"))
)
RESPONSE = {"id": "r", "choices": [{"index": 0, "message": ANSWER}]}
# Shows all that it is given.
FULL_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for m in messages %}"
    "{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}({{ call.function.arguments.city }}){% endfor %}"
    "{{ m.tool_call_id }};{% endfor %}"
)


@pytest.fixture(scope="module")
def tokenizer(qwen):
    return Tokenizer(qwen)


@pytest.fixture(scope="module")
def with_bos(tmp_path_factory):
    """A model whose tokenizer starts every text with token 0, as Llama's does with its BOS."""
    folder, tokenizer = save_random_model(tmp_path_factory.mktemp("bos"), max_position_embeddings=128), make_tokenizer()
    tokenizer.bos_token, tokenizer.chat_template = "<|endoftext|>", FULL_TEMPLATE
    adds_bos = processors.TemplateProcessing(single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    tokenizer.save_pretrained(folder)
    return folder


def load(path, tokenizer, **settings):
    return load_samples(CalibrationSettings(data=str(path), **settings), tokenizer, Progress(visible=False))


def texts(path, tokenizer, **settings):
    return [tokenizer.decode(tokens) for tokens in load(path, tokenizer, **settings).sequences]


def write(folder, *records):
    (path := folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


def chat(*turns):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("completion.jsonl", {}, [chat(("user", "Q?"), ("assistant", "ANSWER"))] * 2),
        ("alpaca.json", {}, [chat(("user", "Do"), ("assistant", "ANSWER"))] * 2),
        ("batch.jsonl", {}, [chat(("system", "You are terse."), ("user", "Weather in Oslo?"))]),
        ("c4.jsonl.gz", {}, ["Warm air"]),
        ("quote.tsv", {}, ['"Hello there, he said', "Second row", "Third row", "Fourth row"]),
        ("single_with_column.json", {"column": "body"}, ["Warm air"]),
        ("parts_null_text.jsonl", {}, [chat(("user", "What?"), ("assistant", "ANSWER"))]),
    ],
)
def test_files_as_users_bring_them(tokenizer, name, keys, expected):
    assert texts(DATA / name, tokenizer, **keys) == expected


@pytest.mark.parametrize(
    "record",
    [
        {"system": "S", "prompt": "Q", "response": "A"},
        {"prompt": [SYSTEM, USER], "completion": [ANSWER]},
        {"System": "S", "Instruction": "Q", "Input": "", "Output": "A"},
        {"system_prompt": "S", "question": "Q", "answer": "A"},
        {"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"request": {"messages": [SYSTEM, USER]}, "response": RESPONSE},
        {"body": {"messages": [SYSTEM, USER]}, "response": {"status_code": 200, "body": RESPONSE}},
        {"messages": [SYSTEM, USER], "choices": RESPONSE["choices"]},
        {"instructions": "S", "input": [USER], "output": [{"role": "assistant", "content": [{"text": "A"}]}]},
    ],
    ids=lambda record: "+".join(record),
)
def test_the_usual_shapes_are_one_chat(tmp_path, tokenizer, record):
    samples = load(write(tmp_path, record), tokenizer)
    assert tokenizer.decode(samples.sequences[0]) == chat(("system", "S"), ("user", "Q"), ("assistant", "A"))
    assert not samples.unused.account()


def test_without_a_chat_template_an_answer_follows_its_prompt(qwen, tmp_path):
    (copy_model(qwen, tmp_path / "base") / "chat_template.jinja").unlink()
    data = write(tmp_path, {"prompt": "Q", "completion": " A"}, {"instruction": "Do", "input": "this", "output": "A"})
    assert texts(data, Tokenizer(tmp_path / "base")) == ["Q A", "Do\n\nthis\nA"]


def test_tools_calls_and_reasoning_reach_a_template_that_takes_them(with_bos, tmp_path):
    tokenizer = Tokenizer(with_bos)
    assert texts(DATA / "tools.jsonl", tokenizer) == [
        '<|endoftext|>[get_weather]system:You are terse.;user:Weather in Oslo?;assistant:(Oslo);tool:{"c": 3}c1;'
        "assistant:It is 3 C.;"
    ]
    thought = write(tmp_path, {"messages": [USER, ANSWER | {"thinking": "Hm."}]})
    assert texts(thought, tokenizer) == ["<|endoftext|>user:Q;assistant:Hm.A;"]
    assert not load(thought, tokenizer).unused.account() and not load(DATA / "tools.jsonl", tokenizer).unused.account()


def test_every_part_that_does_not_reach_the_model_is_reported(qwen, tmp_path):
    source = copy_model(qwen, tmp_path / "source")
    template = "{% for m in messages if m.role != 'system' %}{{ m.content.split('</think>')[-1] }};{% endfor %}"
    (source / "chat_template.jinja").write_text(template)
    data = write(
        tmp_path,
        json.loads((DATA / "tools.jsonl").read_text()),
        json.loads((DATA / "parts_null_text.jsonl").read_text()),
        {"messages": [USER | {"weight": 1}, ANSWER | {"reasoning_content": "Hm."}], "prompt": "Q"},
        {"messages": [USER, {"role": "assistant", "content": "<think>Why?</think>So."}]},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
    )
    report = quantize(source, tmp_path / "run", f"calibration.data={data}", "effort=fast").report
    left_out = [
        "text of system messages",
        "tools",
        "tool calls",
        "image parts",
        "reasoning",
        "text of assistant messages",
    ]
    assert report.quantization["calibration"]["left_out"] == dict.fromkeys(left_out, 1)
    assert report.quantization["calibration"]["unread_fields"] == {"weight of a message": 1, "rejected": 1}
    assert all(part in messages(report.warnings) for part in left_out)


def test_token_ids_are_taken_as_they_are_without_their_padding(qwen, tokenizer, tmp_path):
    assert load(DATA / "input_ids.jsonl", tokenizer).sequences == [[5, 6, 7]]
    padded = write(tmp_path, {"input_ids": [2, 5, 6], "attention_mask": [0, 1, 1]})
    assert load(padded, tokenizer).sequences == [[5, 6]]
    for token in (-1, 1024):
        with pytest.raises(BadInput, match=f"token {token},"):
            quantize(qwen, tmp_path / "run", f"calibration.data={write(tmp_path, {'input_ids': [5, token]})}")


@pytest.mark.parametrize(
    ("suffix", "codec"), [("GZ", gzip), ("bz2", bz2), ("xz", lzma), ("zst", pyarrow.Codec("zstd"))]
)
def test_compressed_files_read_like_plain_ones_within_the_same_limit(tmp_path, tokenizer, suffix, codec):
    (path := tmp_path / f"a.csv.{suffix}").write_bytes(codec.compress(b"text\nWarm air\n" + b"\n" * 2000))
    assert texts(path, tokenizer) == ["Warm air"]
    with pytest.raises(BadInput, match="larger than the limit"):
        list(read_documents(path, max_bytes=1000))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(BadInput, match="cannot be decompressed"):
        load(path, tokenizer)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id\ttext\n1\t"two\nlines ""quoted"""\n2\tb\n', ['two\nlines "quoted"', "b"]),
        ('id\ttext\n1\t"open\n2\tb\n3\tclosed"\n', ['"open', "b", 'closed"']),
        ('text\n"Hi," he said\nb\n', ['"Hi," he said', "b"]),
    ],
)
def test_quotation_marks_in_a_tsv_swallow_no_rows(tmp_path, content, expected):
    (tmp_path / "a.tsv").write_text(content)
    assert [document.text for document in read_documents(tmp_path / "a.tsv")] == expected


def test_each_sample_starts_with_one_bos(with_bos, tmp_path):
    tokenizer, records = Tokenizer(with_bos), [{"text": "a b"}, {"text": "<|endoftext|>a b"}, {"messages": [USER]}]
    sequences = load(write(tmp_path, *records, {"input_ids": [5, 6]}, {"input_ids": [0, 0, 5]}), tokenizer).sequences
    (book := tmp_path / "book.txt").write_text(text := "Warm air rises. " * 50)
    windows = load(book, tokenizer, samples=999, length=16).sequences
    assert [token for window in windows for token in window[1:]] == tokenizer.encode(text, special_tokens=False)
    probes, _ = user_probes(tokenizer, StoredModel(with_bos).spec, GateSettings(text=str(book)))
    sequences += windows + load(book, tokenizer, length=16, shuffle=True).sequences + [probe.tokens for probe in probes]
    assert len(probes) > 1 and all(tokens[0] == 0 and 0 not in tokens[1:] for tokens in sequences)


def test_a_bos_on_each_window_keeps_the_identity_that_version_1_gave_the_text(with_bos, tmp_path):
    (book := tmp_path / "book.txt").write_text(text := "Warm air rises. " * 50)
    whole = Tokenizer(with_bos).backend(text).input_ids
    assert load(book, Tokenizer(with_bos), samples=2, length=16).identity == [whole[:16], whole[16:32]]


@pytest.mark.parametrize("kind", ["file", "text", "folder", "saved", "saved splits"])
def test_a_shuffle_reaches_all_of_sorted_data_and_follows_the_seed(tmp_path, tokenizer, kind):
    rows = [{"text": f"{topic} " * 8 + str(number)} for topic in ("water", "bread") for number in range(300)]
    path = tmp_path / "data"
    path.mkdir()
    if kind.startswith("saved"):
        dataset = Dataset.from_list(rows)
        (dataset if kind == "saved" else DatasetDict(train=dataset, test=dataset.select([0]))).save_to_disk(path)
    elif kind == "text":
        (path := path / "a.txt").write_text("\n".join(row["text"] for row in rows))
    else:
        path = write(path, *rows) if kind == "file" else write(path, *rows).parent
    keys = {"samples": 24, "length": 16}
    assert "bread" not in "".join(texts(path, tokenizer, **keys))
    first, again, other = (texts(path, tokenizer, **keys, shuffle=True, seed=seed) for seed in (0, 0, 1))
    assert first == again != other and len(first) == 24 and 4 <= sum("bread" in text for text in first) <= 20


def test_a_dataset_takes_data_files_and_a_revision(tmp_path, tokenizer, monkeypatch):
    for name in ("a", "b"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": name}))
    assert texts(tmp_path, tokenizer, data_files=["b.*"]) == ["b"]
    with pytest.raises(BadInput, match="pins a dataset on the Hub"):
        load(tmp_path, tokenizer, revision="abc")

    def load_dataset(name, subset, **keys):
        return Dataset.from_list([{"text": keys["revision"]}]).to_iterable_dataset()

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    assert texts("org/name", tokenizer, revision="0123456") == ["0123456"]


def test_a_logged_request_is_probed_without_its_answer_and_with_its_tools(qwen, with_bos):
    def probed(folder, name):
        tokenizer = Tokenizer(folder)
        probes, warnings = user_probes(tokenizer, StoredModel(folder).spec, GateSettings(prompts=str(DATA / name)))
        return [tokenizer.decode(probe.tokens) for probe in probes], probes[0], messages(warnings)

    (text,), probe, warned = probed(qwen, "answered.jsonl")
    assert text == chat(("system", "You are terse."), ("user", "Weather in Oslo?")) + "<|im_start|>assistant\n"
    assert len(probe.request) == 2 and "logged answers (1 record)" in warned
    assert probed(qwen, "completion.jsonl")[0][:2] == ["Q?", chat(("user", "Q?")) + "<|im_start|>assistant\n"]
    assert probed(qwen, "input_ids.jsonl")[1].tokens == (5, 6, 7)
    (text,), probe, _ = probed(with_bos, "tools.jsonl")
    assert "[get_weather]" in text and "3 C." not in text and probe.tools


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
def test_the_first_rows_of_a_large_file_take_little_memory(tmp_path, suffix):
    row = {"csv": '1,"{}"', "tsv": "1\t{}", "jsonl": '{{"text": "{}"}}'}[suffix].format("word " * 200)
    header = {"csv": "id,text\n", "tsv": "id\ttext\n", "jsonl": ""}[suffix]
    (path := tmp_path / f"large.{suffix}").write_text(header + f"{row}\n" * 30_000)
    tracemalloc.start()
    try:
        assert len(list(islice(read_documents(path), 32))) == 32
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "content",
    [
        "Rain falls,statement\nWhy so,question\nSnow melts,statement\n",
        "Why is the sky blue?,question\nRain falls,statement\n",
        "1,question,why\n2,statement,rain\n",
        "question,why\nstatement,rain\nquestion,how\n",
        "rain\nquestion\nsnow\n",
    ],
)
def test_a_table_without_a_header_is_refused_though_a_cell_has_a_columns_name(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(BadInput, match="looks like data"):
        list(read_documents(tmp_path / "a.csv"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.yaml", "# Mine\nprompts:\n  - No\n  - |-\n    Two\n    lines\n"),
        ("p.YML", '- prompt: No\n- text: "Two\\nlines"\n'),
        ("p.jsonlines", '{"text": "No"}\n{"text": "Two\\nlines"}\n'),
        ("p.csv", 'My prompts\n\ntext\nNo\n"Two\nlines"\n'),
    ],
)
def test_prompts_are_the_records_of_a_file_and_not_its_lines(tmp_path, trained, name, content):
    (tmp_path / name).write_text(content)
    probes, _ = user_probes(Tokenizer(trained), StoredModel(trained).spec, GateSettings(prompts=str(tmp_path / name)))
    assert [probe.request for probe in probes if not probe.chat] == ["No", "Two\nlines"]


@pytest.mark.parametrize(("name", "content"), [("a.txt", "Rain."), ("a.jsonl", '"Rain."\n"Snow."\n'), ("self", None)])
def test_a_column_that_cannot_apply_is_refused(tmp_path, trained, name, content):
    if content:
        (name := tmp_path / name).write_text(content)
    with pytest.raises(BadInput, match="column=body cannot apply"):
        quantize(trained, tmp_path / "run", f"calibration.data={name}", "calibration.column=body")
