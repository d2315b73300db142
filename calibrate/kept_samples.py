"""Keeps the samples of a Hub dataset until their run has ended, since streaming them takes minutes."""

import hashlib
import json
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

from quantgate.calibrate.data import Samples
from quantgate.calibrate.settings import CalibrationSettings
from quantgate.checkpoint.files import hash_files, read_json, side_files, write_atomically
from quantgate.core.paths import user_path
from quantgate.core.stored_files import from_json, reading
from quantgate.model.encoding import Unused


class KeptSamples:
    """The file's name follows from the settings and the model's tokenizer, so no other run's samples are taken."""

    def __init__(self, folder: Path, settings: CalibrationSettings, model_folder: Path) -> None:
        origin = json.dumps([asdict(settings), hash_files(model_folder, side_files(model_folder))], sort_keys=True)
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
