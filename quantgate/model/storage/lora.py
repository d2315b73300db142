"""Reads a PEFT LoRA adapter, and says what it does to each tensor of its base."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import isfinite, sqrt
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantgate.checkpoint.files import read_json
from quantgate.checkpoint.locate import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from quantgate.checkpoint.tensors import map_tensor, read_headers
from quantgate.core.errors import BadInput, DamagedCheckpoint, Unsupported
from quantgate.core.guard import bounded
from quantgate.core.stored_files import reading
from quantgate.model.run.linear import is_conv1d
from quantgate.model.structure.config import with_text_settings
from quantgate.model.structure.skeleton import leaf_of, parent_of
from quantgate.model.structure.spec import ModelSpec

# torch.compile puts this into the names of what it wraps.
COMPILED = "_orig_mod."
# The keys of adapter_config.json that are followed here, or that the tensors or only training depend on.
# Any other that is set is refused, since PEFT adds variants with arithmetic of their own.
KNOWN_KEYS = (
    "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out", "lora_bias", "modules_to_save",
    "trainable_token_indices", "ensure_weight_tying", "base_model_name_or_path", "revision", "peft_type", "task_type",
    "init_lora_weights", "r", "rank_pattern", "bias", "target_modules", "exclude_modules", "layers_to_transform",
    "layers_pattern", "lora_dropout", "inference_mode", "auto_mapping", "peft_version", "megatron_core", "eva_config",
    "qalora_group_size", "runtime_config",
)  # fmt: skip
# The others, such as PiSSA, OLoRA and LoftQ, change the base before training.
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
# By how a stored name ends: the tensor of the model that it bears on, and its role there. The first that fits counts.
ROLES = {
    r"lora_A\.weight": ("weight", "a"),
    r"lora_B\.weight": ("weight", "b"),
    r"lora_B\.bias": ("bias", "offset"),
    r"lora_embedding_A": ("weight", "table_a"),
    r"lora_embedding_B": ("weight", "table_b"),
    r"lora_magnitude_vector(\.weight)?": ("weight", "magnitude"),
    r"token_adapter\.trainable_tokens_delta": ("weight", "rows"),
    r"(token_adapter\.)?(base_layer|original_module)\.weight": ("weight", "frozen"),
    r"(base_layer|original_module)\.bias": ("bias", "frozen"),
    r"modules_to_save\.weight": ("weight", "saved"),
    r"modules_to_save\.bias": ("bias", "saved"),
}


@dataclass(frozen=True)
class Update:
    """Holds what an adapter does to one tensor. Its own tensors are read when they are needed."""

    module: str
    # By role.
    parts: dict[str, Callable[[], Tensor]]
    alpha: float
    # What alpha is divided by, given the rank.
    divisor: Callable[[int], float]
    # Whether the tensor is [inputs, outputs], as an embedding and GPT-2's linears are.
    is_transposed: bool
    # The tokens whose rows were trained by themselves.
    tokens: tuple[int, ...]

    @property
    def replacement(self) -> Callable[[], Tensor] | None:
        return self.parts.get("saved") or self.parts.get("frozen")

    def factors(self) -> tuple[Tensor, Tensor] | None:
        """Return the two matrices whose product is added. The scale is in the second."""
        if "a" not in self.parts:
            return None
        a, b = self.parts["a"]().float(), self.parts["b"]().float()
        left, right = (a.T, b.T) if self.is_transposed else (b, a)
        return left, right * (self.alpha / self.divisor(len(a)))

    def has_same_effect(self, other: "Update") -> bool:
        def effect(update: Update) -> list[Tensor | None]:
            stored = (update.replacement, update.parts.get("rows"))
            return [*(load() if load else None for load in stored), *(update.factors() or (None, None))]

        pairs = zip(effect(self), effect(other), strict=True)
        is_dora = "magnitude" in self.parts or "magnitude" in other.parts
        return not is_dora and all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs)


class Adapter:
    """Reads an adapter's two files, and refuses what it cannot merge as PEFT would."""

    def __init__(self, folder: Path, base: ModelSpec) -> None:
        self._config, self._base = adapter_config(folder), base
        # By the path of each tensor in transformers' model.
        parts: dict[str, dict[str, Callable[[], Tensor]]] = {}
        modules = {}
        for key, header in read_headers(folder / ADAPTER_WEIGHTS).items():
            module, leaf, role = _parse(key)
            modules[path := self._path_of(f"{module}.{leaf}")] = module
            parts.setdefault(path, {})[role] = partial(map_tensor, folder, key, header)
        if not parts:
            raise DamagedCheckpoint(f"{ADAPTER_WEIGHTS} holds no tensors.")
        self.embedding, self.head = (
            f"{path}.weight" for path in (base.skeleton.embedding_path, base.skeleton.head_path)
        )
        with reading(folder / ADAPTER_CONFIG, "Save the adapter again."), bounded(f"Reading {ADAPTER_CONFIG}"):
            self.updates = {path: self._update(modules[path], found) for path, found in parts.items()}
            copies = () if self._config.get("ensure_weight_tying") else self._config.get("modules_to_save") or ()
            self._copies = tuple(map(str, copies))
        self.stays_tied = base.tied and self._share_between_tied()

    def _path_of(self, name: str) -> str:
        """An adapter of a model with towers may have been trained on its text model alone."""
        path = self._base.names.loaded(name)
        inner = f"{parent_of(self._base.skeleton.blocks_path)}.{path.partition('.')[2]}"
        return inner if parent_of(path) not in self._modules and parent_of(inner) in self._modules else path

    def _update(self, module: str, parts: dict[str, Callable[[], Tensor]]) -> Update:
        config, is_table = self._config, "table_a" in parts
        parts = {role.removeprefix("table_"): load for role, load in parts.items()}
        wants_magnitude = "a" in parts and bool(config.get("use_dora"))
        if ("a" in parts) != ("b" in parts) or ("magnitude" in parts) != wants_magnitude:
            raise BadInput(f"The adapter's tensors for {module:.200} are incomplete, or do not fit its use_dora.")
        patterns = config.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module))
        if not isfinite(alpha := float(next(alphas, config["lora_alpha"]))):
            raise ValueError(f"alpha is {alpha}")
        tokens = (config.get("trainable_token_indices") or ()) if "rows" in parts else ()
        if isinstance(tokens, dict):
            named = [rows for name, rows in tokens.items() if module.endswith(name)]
            # A tied head follows the embedding.
            tokens = (named or list(tokens.values()))[0]
        # PEFT corrects `fan_in_fan_out` for each module by its class.
        target = self._modules.get(parent_of(self._path_of(f"{module}.weight")))
        is_transposed = is_table or (target is not None and is_conv1d(target))
        return Update(
            module, parts, alpha, sqrt if config.get("use_rslora") else float, is_transposed, tuple(map(int, tokens))
        )

    @cached_property
    def _modules(self) -> dict[str, Any]:
        return dict(self._base.skeleton.model.named_modules())

    def _share_between_tied(self) -> bool:
        """Give the embedding and the head what the other's entry says of the tensor that they share.

        Return whether they are still equal. As in training, a LoRA on one of them leaves the other alone.
        """
        blank = Update("", {}, 0, float, False, ())
        pair = {path: self.updates.get(path, blank) for path in (self.embedding, self.head)}
        for (path, ours), theirs in zip(pair.items(), reversed(pair.values()), strict=True):
            shared = {role: load for role, load in theirs.parts.items() if role in ("frozen", "rows")}
            if "saved" in theirs.parts and not self._is_copied(theirs):
                shared["frozen"] = theirs.parts["saved"]
            if shared and not self._is_copied(ours):
                tokens = ours.tokens or theirs.tokens
                self.updates[path] = replace(ours, parts=shared | ours.parts, tokens=tokens)
        return self.updates.get(self.embedding, blank).has_same_effect(self.updates.get(self.head, blank))

    def _is_copied(self, update: Update) -> bool:
        """PEFT trains a copy of each of `modules_to_save`, which is tied to nothing unless it is asked to be."""
        return "saved" in update.parts and update.module.endswith(self._copies)

    def merged_config(self) -> dict[str, Any]:
        """Return the base's config, with any added tokens, and without a tie that the adapter has undone."""
        update, changes = self.updates.get(self.embedding), {}
        if update and update.replacement and (rows := len(update.replacement())) != self._base.skeleton.vocabulary:
            changes["vocab_size"] = rows
        untied = {"tie_word_embeddings": False} if self._base.tied and not self.stays_tied else {}
        return with_text_settings(self._base.stored_config, changes | untied) | untied


def adapter_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / ADAPTER_CONFIG)
    wanted = {"peft_type": ("LORA",), "task_type": ("CAUSAL_LM", None), "init_lora_weights": PLAIN_STARTS}
    refused = [key for key, values in wanted.items() if config.get(key) not in values]
    for key in refused + [key for key, value in config.items() if value and key not in KNOWN_KEYS]:
        raise Unsupported(
            f"An adapter with {key:.60}={config.get(key)!r:.80} is not supported. Merge it with PEFT's "
            "merge_and_unload and save_pretrained, and use that folder."
        )
    return config


def _parse(key: str) -> tuple[str, str, str]:
    """Return the module, the name of its tensor, and the role of what is stored under `key`."""
    name = key.replace(COMPILED, "").removeprefix("base_model.model.")
    for ending, (leaf, role) in ROLES.items():
        if found := re.fullmatch(rf"(.+?)\.{ending}", name):
            return found[1], leaf, role
    return parent_of(name), leaf_of(name), "saved"
