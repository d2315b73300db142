import csv
import json
import random

import pyarrow
import pytest
from pyarrow import parquet

from quantgate.api import BadInput
from quantgate.calibrate.data import load_samples
from quantgate.calibrate.settings import CalibrationSettings
from quantgate.core.progress import Progress
from quantgate.core.records import read_documents
from quantgate.core.text import printable
from quantgate.model.storage.tokenizer import Tokenizer

from testing.helpers import quantize
from testing.tiny_types import make_tokenizer

TEXTS = ["The river, at last.", 'She said "no";\nthen left.', "Żółć 你好\u2028here"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture(scope="module")
def tokenizer(qwen):
    return Tokenizer(qwen)


def write(path, records, delimiter=","):
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in records)
    else:
        lines = [records] if suffix == ".json" else records
        path.write_text("\n\n".join(json.dumps(line, ensure_ascii=False) for line in lines))
    return path


def load(path, tokenizer, **settings):
    return load_samples(CalibrationSettings(data=str(path), **settings), tokenizer, Progress(visible=False))


@pytest.mark.parametrize("suffix", [".jsonl", ".JSON", ".csv", ".parquet"])
def test_every_file_type_gives_text_and_chats(tmp_path, tokenizer, suffix):
    texts = write(tmp_path / f"texts{suffix}", [{"id": 1, "Text": text} for text in TEXTS])
    assert load(texts, tokenizer).sequences == [tokenizer.backend(text).input_ids for text in TEXTS]
    (tokens,) = load(write(tmp_path / f"chats{suffix}", [{"messages": CHAT}]), tokenizer).sequences
    assert tokenizer.decode(tokens) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"


@pytest.mark.parametrize("seed", range(20))
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, seed):
    draw = random.Random(seed)
    texts = ["x" + "".join(draw.choices("ab ,;\"'\n\té你{", k=draw.randrange(30))) for _ in range(5)]
    path = tmp_path / f"data{draw.choice(['.csv', '.jsonl', '.json'])}"
    write(
        path,
        [{"id": 1, draw.choice(["text", "TEXT"]) if path.suffix != ".csv" else "Text": t} for t in texts],
        draw.choice(",;\t"),
    )
    saved = ("\n" + path.read_text() + "\n\n").replace("\n", draw.choice(["\n", "\r\n"]))
    path.write_bytes(saved.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"])))
    assert [document.text for document in read_documents(path)] == texts


def test_plain_text_is_cut_into_consecutive_windows(tmp_path, tokenizer):
    text = " ".join(f"word{number}" for number in range(3000))
    (tmp_path / "book.txt").write_text(text)
    whole = tokenizer.backend(text).input_ids
    few = load(tmp_path / "book.txt", tokenizer, samples=3, length=10)
    assert few.sequences == [whole[:10], whole[10:20], whole[20:30]] and few.data_left
    every = load(tmp_path / "book.txt", tokenizer, samples=9999, length=512)
    assert [token for window in every.sequences for token in window] == whole and not every.data_left


def test_the_report_accounts_for_every_record(qwen, tmp_path):
    lengths = [len(make_tokenizer()(text).input_ids) for text in ("short", "long " * 100)]
    data = write(tmp_path / "data.jsonl", [{"text": text} for text in ("short", " ", "long " * 100, None)])
    report = quantize(qwen, tmp_path / "run", f"calibration.data={data}").report
    assert report.quantization["calibration"] == {
        "spared_samples": 0,
        "samples": 2,
        "tokens": lengths[0] + 64,
        "empty_records": 2,
        "cut_records": 1,
        "cut_tokens": lengths[1] - 64,
        "data_left": False,
    }


def test_a_dataset_is_streamed_by_split(tmp_path, tokenizer):
    (tmp_path / "data").mkdir()
    write(tmp_path / "data/train-00000-of-00001.parquet", [{"prompt": "no", "messages": CHAT[:1]}])
    write(tmp_path / "data/train_sft-00000-of-00001.parquet", [{"prompt": "no", "messages": CHAT}] * 3)
    samples = load(tmp_path, tokenizer, split="train_sft", samples=2)
    assert len(samples.sequences) == 2 and samples.data_left and "Hello" in tokenizer.decode(samples.sequences[0])
    with pytest.raises(BadInput, match="train_sft"):
        load(tmp_path, tokenizer, split="tset")


def test_sharegpt_conversations_are_chats(tmp_path):
    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    (document,) = read_documents(write(tmp_path / "data.json", [{"conversations": turns}]))
    assert document.messages == CHAT


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", b'{"body": "a"}\n{"body": "b"}', "Found: body"),
        ("a.jsonl", b'{"text": 5}', "expected text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "needs a role and a text content"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.csv", b"text\na,b\n", "line 2: more cells"),
        ("a.csv", b'text\n"never closed\nb\n', "not valid CSV"),
        ("a.parquet", b"text", "not a readable Parquet"),
        ("a.txt", b"fine\ncaf\xe9", "line 2: this is not UTF-8"),
        ("a.txt", b" \n", "holds no text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_data_is_refused_with_its_cause(tmp_path, tokenizer, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        load(tmp_path / name, tokenizer)


def test_a_missing_file_is_not_looked_for_on_the_hub(tokenizer):
    with pytest.raises(BadInput, match="there is no file"):
        load("data/missing.jsonl", tokenizer)


def test_control_characters_are_spelt_out():
    assert printable("a\x1b[2Jb\r\u202e\n你") == "a\\x1b[2Jb\\r\\u202e\\n你"
