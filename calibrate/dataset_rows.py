"""The rows of a dataset: on the Hub, a folder of data files, or a folder that `save_to_disk` wrote."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from quantgate.calibrate.settings import CalibrationSettings
from quantgate.core.documents import Document, as_document
from quantgate.core.errors import BadInput, QuantgateError, RunFailed, first_line
from quantgate.core.paths import user_path
from quantgate.core.progress import Advance

# A dataset may be endless for all purposes, so a shuffle draws from this many rows of its shards in a random order.
SHUFFLED_ROWS = 250_000
SAVED_TO_DISK = ("state.json", "dataset_dict.json")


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
