"""Loads calibration samples from a local file or a dataset, and accounts for what was used."""

import hashlib
import heapq
import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from quantgate.calibrate.settings import CalibrationSettings
from quantgate.checkpoint.files import TOKENIZER_FILES, hash_files, read_json, side_files, write_atomically
from quantgate.core.documents import Document, as_document
from quantgate.core.errors import BadInput, QuantgateError, RunFailed, first_line
from quantgate.core.progress import Advance, Progress
from quantgate.core.records import holds_records, read_documents
from quantgate.core.stored_files import from_json, reading
from quantgate.core.text import content_suffix, read_text, user_path
from quantgate.model.storage.tokenizer import Tokenizer, Unused, encode_document

# More than any token takes on average.
CHARACTERS_PER_TOKEN = 16
# A dataset may be endless for all purposes, so a shuffle draws from this many rows of its shards in a random order.
SHUFFLED_ROWS = 250_000
SAVED_TO_DISK = ("state.json", "dataset_dict.json")


@dataclass
class Samples:
    sequences: list[list[int]] = field(default_factory=list)
    empty_records: int = 0
    spared_samples: int = 0
    cut_records: int = 0
    cut_tokens: int = 0
    data_left: bool = False
    unused: Unused = field(default_factory=Unused)
    # Stands for the sequences in the fingerprint of the weights, where version 1 cut the same text without a BOS.
    identity: list[list[int]] | None = None

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    def thinned(self, tokens: int | None) -> "Samples":
        """Return evenly spaced samples that hold about `tokens`, if there are more."""
        count = len(self.sequences)
        kept = count if tokens is None else min(count, -(-count * tokens // self.tokens))
        sequences = [self.sequences[turn * count // kept] for turn in range(kept)]
        return replace(self, sequences=sequences, spared_samples=count - kept)

    def account(self) -> dict[str, Any]:
        counts = {name: value for name, value in vars(self).items() if isinstance(value, int)}
        return {"samples": len(self.sequences), "tokens": self.tokens, **counts, **self.unused.account()}

    def summary(self, wanted: int) -> str:
        parts = [f"Calibration: {self.tokens:,} tokens in {len(self.sequences):,} samples"]
        if self.spared_samples:
            parts.append(f"effort=fast does without {self.spared_samples:,} more")
        if len(self.sequences) + self.spared_samples < wanted:
            parts.append(f"the data has no more of the {wanted:,} asked for")
        if self.cut_records:
            parts.append(f"{self.cut_records:,} cut to calibration.length, by {self.cut_tokens:,} tokens in all")
        if self.empty_records:
            parts.append(f"empty records skipped: {self.empty_records:,}")
        if self.data_left:
            parts.append("the rest of the data is unused")
        return "; ".join(parts + self.unused.phrases()) + "."


def load_samples(settings: CalibrationSettings, tokenizer: Tokenizer, progress: Progress) -> Samples:
    path = user_path(settings.data)
    if settings.revision and path.exists():
        raise BadInput(f"calibration.revision pins a dataset on the Hub, but {settings.data} is on this machine.")
    if settings.data_files and path.is_file():
        raise BadInput(f"calibration.data_files chooses among a dataset's files, but {settings.data} is one file.")
    if path.is_file() and holds_records(path):
        samples = _from_records(read_documents(path, settings.column), settings, tokenizer)
    elif path.is_file():
        settings.refuse_column(f"{settings.data} is read as plain text, by its ending")
        samples = (_from_shuffled_text if settings.shuffle else _from_text)(read_text(path), settings, tokenizer)
    elif not path.is_dir() and _looks_like_path(settings.data):
        raise BadInput(f"calibration.data: there is no file {settings.data}.")
    else:
        with progress.stage("Reading the dataset", 1) as advance:
            samples = _from_records(dataset_documents(settings, advance), settings, tokenizer)
    if not samples.sequences:
        raise BadInput(f"calibration.data: {settings.data} holds no text.")
    return samples


def _looks_like_path(name: str) -> bool:
    is_data_file = holds_records(Path(name)) or content_suffix(Path(name)) in (".txt", ".md")
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or is_data_file


def _from_text(text: str, settings: CalibrationSettings, tokenizer: Tokenizer) -> Samples:
    """Return consecutive windows of the whole text's tokens."""
    count, length = settings.samples, settings.length
    tokens = tokenizer.encode_prefix(text, count * length + 1)[0] if text.strip() else []
    windows = tokenizer.windows(tokens[: count * length + 2], length)
    plain = [tokens[start : start + length] for start in range(0, min(len(tokens), count * length), length)]
    # Saved activations resume only with sequences of the same lengths.
    is_alike = list(map(len, plain)) == list(map(len, windows[:count]))
    return Samples(windows[:count], data_left=len(windows) > count, identity=plain if is_alike else None)


def _from_shuffled_text(text: str, settings: CalibrationSettings, tokenizer: Tokenizer) -> Samples:
    """Return windows from anywhere in the text. Of a long one, only the chosen stretches are tokenized."""
    draw, step = random.Random(settings.seed), CHARACTERS_PER_TOKEN * settings.length
    starts = range(0, len(text), step)
    chosen = sorted(draw.sample(starts, min(len(starts), settings.samples)))
    kept = "".join(text[start : start + step] for start in chosen)
    windows = tokenizer.windows(tokenizer.encode(kept) if kept.strip() else [], settings.length)
    sequences = draw.sample(windows, min(len(windows), settings.samples))
    return Samples(sequences, data_left=len(windows) > len(sequences) or len(kept) < len(text))


def _from_records(documents: Iterator[Document], settings: CalibrationSettings, tokenizer: Tokenizer) -> Samples:
    """Take one sample from each record: from the first ones, or with `shuffle` from any."""
    samples, draw = Samples(), random.Random(settings.seed)

    def filled() -> Iterator[tuple[int, Document]]:
        for number, document in enumerate(documents, 1):
            samples.empty_records += document.is_empty
            if document.is_empty:
                samples.unused.add(document, [])
            else:
                yield number, document

    chosen = heapq.nsmallest(settings.samples + 1, filled(), lambda _: draw.random()) if settings.shuffle else filled()
    for number, document in chosen:
        if len(samples.sequences) == settings.samples:
            samples.data_left = True
            break
        try:
            tokens, count = encode_document(document, tokenizer, settings.length, samples.unused)
        except BadInput as error:
            raise BadInput(f"{settings.data}, record {number}: {error}") from error
        samples.empty_records += not tokens
        samples.cut_records += count > len(tokens)
        samples.cut_tokens += count - len(tokens)
        samples.sequences += [tokens] if tokens else []
    return samples


def dataset_documents(settings: CalibrationSettings, advance: Advance) -> Iterator[Document]:
    """Yield the rows. `advance` gets each one's share of the most that will be read."""
    try:
        rows = _open(settings)
    except Exception as error:  # datasets passes on the errors of many libraries.
        raise BadInput(
            f"calibration.data={settings.data} is no file, and cannot be opened as a dataset: {first_line(error)}"
        ) from error
    split = (rows.info.splits or {}).get(settings.split)
    most = min(SHUFFLED_ROWS, (split and split.num_examples) or SHUFFLED_ROWS) if settings.shuffle else settings.samples
    try:
        for number, row in enumerate(islice(rows, SHUFFLED_ROWS if settings.shuffle else None), 1):
            advance(1 / most)
            yield as_document(row, settings.column, f"{settings.data}, row {number}")
    except QuantgateError:
        raise
    except Exception as error:
        raise RunFailed(f"Reading the dataset {settings.data} failed: {first_line(error)}") from error


def _open(settings: CalibrationSettings) -> Any:
    from datasets import DatasetDict, load_dataset, load_from_disk

    folder = user_path(settings.data)
    if any((folder / name).exists() for name in SAVED_TO_DISK):
        if settings.data_files or settings.subset:
            raise ValueError("a folder from save_to_disk has no data_files or subset to choose")
        saved = load_from_disk(str(folder))
        if isinstance(saved, DatasetDict) and settings.split not in saved:
            raise ValueError(f"it has no split {settings.split}, only {', '.join(saved)}")
        saved = saved[settings.split] if isinstance(saved, DatasetDict) else saved
        rows = saved.with_format(None).to_iterable_dataset(num_shards=max(1, min(len(saved), 32)))
    else:
        rows = load_dataset(
            str(folder) if folder.is_dir() else settings.data,
            settings.subset,
            data_files={settings.split: settings.data_files} if settings.data_files else None,
            split=settings.split,
            revision=settings.revision,
            streaming=True,
        )
    # A larger buffer would be quicker, but would draw other samples, and so disown the weights that users have.
    return rows.shuffle(seed=settings.seed, buffer_size=1) if settings.shuffle else rows


class KeptSamples:
    """Keeps the samples of a Hub dataset until their run has ended, since streaming them takes minutes.

    The file's name follows from the settings and the model's tokenizer, so no other run's samples are taken.
    """

    def __init__(self, folder: Path, settings: CalibrationSettings, model_folder: Path) -> None:
        origin = json.dumps(
            [asdict(settings), hash_files(model_folder, side_files(model_folder, TOKENIZER_FILES))], sort_keys=True
        )
        self._file = folder / f"{hashlib.sha256(origin.encode()).hexdigest()}.samples.json"
        # Data on this machine is read anew, since its owner may have changed it.
        self._is_remote = not user_path(settings.data).exists()

    def load(self) -> Samples | None:
        if not (self._is_remote and self._file.exists()):
            return None
        with reading(self._file, "Delete it, and run the command again."):
            content = read_json(self._file, limit=None)
            unused = {
                kind: Counter(from_json(dict[str, int], counts)) for kind, counts in content.pop("unused").items()
            }
            return replace(from_json(Samples, content), unused=Unused(**unused))

    def save(self, samples: Samples) -> None:
        if self._is_remote:
            write_atomically(self._file, json.dumps(vars(samples) | {"unused": samples.unused.account()}))
