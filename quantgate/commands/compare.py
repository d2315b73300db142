"""Runs the `compare` command."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from quantgate.checkpoint.files import CONFIG, write_atomically
from quantgate.checkpoint.locate import Location, locate
from quantgate.commands.run_folder import FOLDER_BY_VERDICT, RunFolder
from quantgate.compare.result import SIGNATURES, Comparison, render_page
from quantgate.compare.scoring import Scorer, built_in_windows, differences
from quantgate.config.schema import Comparing
from quantgate.core.device import choose_device
from quantgate.core.errors import BadInput
from quantgate.core.progress import Progress
from quantgate.core.stored_files import require_ours
from quantgate.core.text import user_path
from quantgate.evaluate.teacher_forcing import TokenSequence
from quantgate.kernels import ops
from quantgate.model.storage.adapted import locate_source
from quantgate.model.storage.source import open_source
from quantgate.model.storage.stored import StoredModel
from quantgate.model.storage.tokenizer import Tokenizer, Unused, require_known
from quantgate.validate.probes import Dimensions, text_windows


@torch.no_grad()
@ops.fp32_precision("ieee")
def run_compare(checkpoints: Mapping[str, str], settings: Comparing, progress: Progress) -> Comparison:
    """Rank the checkpoints, of which the mapping has the folder or Hub id for each name to show."""
    device = choose_device(settings.device)
    locations = {name: locate(_weights_of(given), progress) for name, given in checkpoints.items()}
    name, commit, base = (settings.source, None, None) if settings.source else _common_source(list(locations.values()))
    origin = locate_source(name, progress, commit, settings.base or base)
    folder = user_path(settings.output).resolve()
    for location in (*origin.parts, *locations.values()):
        if folder.is_relative_to(location.folder):
            raise BadInput(f"The output lies in {location.name}, which must not change. Choose another output.")
    for name, signature in SIGNATURES.items():
        require_ours(folder / name, signature)
    origin.fetch_weights(progress)
    with _naming("source"):
        source = open_source(origin.folder)
    models = {}
    for name, location in locations.items():
        with _naming(name):
            location.fetch_weights(progress)
            models[name] = _open(location, source)
    context = min(model.spec.context for model in (source, *models.values()))
    windows = _windows(source.tokenizer, Dimensions(context, source.spec.vocabulary), settings, unused := Unused())
    folder.mkdir(parents=True, exist_ok=True)
    scorer = Scorer(source, windows, device, progress)
    ranked = sorted((scorer.measure(name, model) for name, model in models.items()), key=lambda one: one.standing.kl)
    comparison = Comparison(
        source=origin.name,
        text=settings.text or "the built-in prose, code and chat",
        tokens=int(scorer.counts.sum()),
        windows=len(windows),
        source_perplexity=scorer.source_perplexity,
        standings=[measured.standing for measured in ranked],
        differences=list(differences(ranked, scorer.counts)),
        warnings=[f"Of the text, {phrase}." for phrase in unused.phrases()],
        folder=folder,
    )
    for name, text in zip(SIGNATURES, (comparison.to_json(), render_page(comparison)), strict=True):
        write_atomically(folder / name, text)
    return comparison


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from error


def _weights_of(given: str) -> str:
    """A run folder stands for its weights."""
    weights = [] if (user_path(given) / CONFIG).exists() else RunFolder(Path(given)).weight_folders()
    return str(weights[0]) if weights else given


def _common_source(locations: list[Location]) -> tuple[str, str | None, str | None]:
    """Return the name, commit and any base of the source that the reports of our own runs agree on."""
    runs = [RunFolder(given.folder.parent) for given in locations if given.folder.name in FOLDER_BY_VERDICT.values()]
    named = [report.source for run in runs if (report := run.last_report()) and report.source]
    if len({source["folder"] for source in named}) != 1:
        cause = "They were made from different models." if named else "No report beside them names one."
        raise BadInput(f"Add source=<a Hub id or a folder>, the model to compare the checkpoints with. {cause}")
    source = named[0]
    return source["name" if source["commit"] else "folder"], source["commit"], source.get("base")


def _open(location: Location, source: StoredModel) -> StoredModel:
    model = StoredModel(location.folder).checked()
    has_tokens = source.tokenizer.backend.get_vocab().items() <= model.tokenizer.backend.get_vocab().items()
    if not has_tokens or model.spec.vocabulary != source.spec.vocabulary:
        raise BadInput("its vocabulary is not the source's, so their predictions cannot be compared.")
    return model


def _windows(
    tokenizer: Tokenizer, model: Dimensions, settings: Comparing, unused: Unused
) -> Mapping[TokenSequence, str | None]:
    if not settings.text:
        built_in = built_in_windows(tokenizer, model.context)
        require_known([token for window in built_in for token in window.tokens], model.vocabulary, "The built-in text")
        return built_in
    windows = list(text_windows(user_path(settings.text), tokenizer, model, settings.tokens, unused))
    if len(windows) < 2:
        raise BadInput(
            f"{settings.text} gives one window, of {len(windows[0].tokens):,} tokens, and an interval needs two. "
            "Give more text, or more tokens."
        )
    return dict.fromkeys(windows)
