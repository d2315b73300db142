"""Calibration samples from a local file or a Hub dataset, with an account of what was used."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantgate.calibrate.settings import CalibrationSettings
from quantgate.errors import BadInput, QuantgateError, RunFailed, first_line
from quantgate.model.tokenizer import Tokenizer
from quantgate.text import RECORD_SUFFIXES, Document, as_document, holds_records, read_documents, read_text


@dataclass
class Samples:
    sequences: list[list[int]] = field(default_factory=list)
    empty_records: int = 0
    spared_samples: int = 0
    cut_records: int = 0
    cut_tokens: int = 0
    data_left: bool = False

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    def thinned(self, tokens: int | None) -> "Samples":
        """Evenly spaced samples that hold about `tokens`, if there are more."""
        count = len(self.sequences)
        kept = count if tokens is None else min(count, -(-count * tokens // self.tokens))
        sequences = [self.sequences[turn * count // kept] for turn in range(kept)]
        return replace(self, sequences=sequences, spared_samples=count - kept)

    def account(self) -> dict[str, Any]:
        counts = {name: value for name, value in vars(self).items() if name != "sequences"}
        return {"samples": len(self.sequences), "tokens": self.tokens, **counts}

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
        return "; ".join(parts) + "."


def load_samples(settings: CalibrationSettings, tokenizer: Tokenizer) -> Samples:
    path = Path(settings.data).expanduser()
    if path.is_file() and holds_records(path):
        samples = _from_records(read_documents(path, settings.column), settings, tokenizer)
    elif path.is_file():
        samples = _from_text(read_text(path), settings, tokenizer)
    elif not path.is_dir() and _looks_like_path(settings.data):
        raise BadInput(f"calibration.data: there is no file {settings.data}.")
    else:
        samples = _from_records(_dataset_documents(settings), settings, tokenizer)
    if not samples.sequences:
        raise BadInput(f"calibration.data: {settings.data} holds no text.")
    return samples


def _looks_like_path(name: str) -> bool:
    endings = (*RECORD_SUFFIXES, ".txt", ".md")
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.lower().endswith(endings)


def _from_text(text: str, settings: CalibrationSettings, tokenizer: Tokenizer) -> Samples:
    """Consecutive windows of the whole text's tokens."""
    wanted = settings.samples * settings.length
    tokens = tokenizer.encode_start(text, wanted + 1)
    starts = range(0, min(len(tokens), wanted) if text.strip() else 0, settings.length)
    return Samples([tokens[start : start + settings.length] for start in starts], data_left=len(tokens) > wanted)


def _from_records(documents: Iterator[Document], settings: CalibrationSettings, tokenizer: Tokenizer) -> Samples:
    """One sample from each record, in the order of the data."""
    samples = Samples()
    for number, document in enumerate(documents, 1):
        if len(samples.sequences) == settings.samples:
            samples.data_left = True
            break
        if isinstance(document, str):
            tokens = tokenizer.encode(document) if document.strip() else []
        else:
            try:
                tokens = tokenizer.encode_chat(document, open_answer=False)
            except BadInput as error:
                raise BadInput(f"{settings.data}, record {number}: {error}") from error
        if not tokens:
            samples.empty_records += 1
            continue
        if len(tokens) > settings.length:
            samples.cut_records += 1
            samples.cut_tokens += len(tokens) - settings.length
        samples.sequences.append(tokens[: settings.length])
    return samples


def _dataset_documents(settings: CalibrationSettings) -> Iterator[Document]:
    from datasets import load_dataset

    folder = Path(settings.data).expanduser()
    name = str(folder) if folder.is_dir() else settings.data
    try:
        rows = load_dataset(name, settings.subset, split=settings.split, streaming=True)
    except Exception as error:  # datasets passes on the errors of many libraries.
        raise BadInput(
            f"calibration.data={settings.data} is no file, and cannot be opened as a dataset: {first_line(error)}"
        ) from error
    try:
        for number, row in enumerate(rows, 1):
            yield as_document(row, settings.column, f"{settings.data}, row {number}")
    except QuantgateError:
        raise
    except Exception as error:
        raise RunFailed(f"Reading the dataset {settings.data} failed: {first_line(error)}") from error
