"""Between transformers' module paths and the names in files. Only this file uses its conversion tables."""

import re
from collections.abc import Container, Iterable
from typing import Any

from quantgate.model.skeleton import Skeleton


class Names:
    def __init__(self, skeleton: Skeleton) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self._skeleton, model = skeleton, skeleton.model
        self._paths: Container[str] = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        transforms = get_model_conversion_mapping(model)
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._undone = [(converter, converter.reverse_transform()) for converter in self._converters]
        self._renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
        # save_pretrained undoes these.
        self._reversed = [
            transform.reverse_transform()
            for transform in reversed(get_model_conversion_mapping(model, add_legacy=False))
            if type(transform).__name__ == "WeightRenaming"
        ]
        self.ignored: list[str] = sorted(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())

    def loaded(self, name: str) -> str:
        """The path that from_pretrained renames a stored tensor to, before it joins or splits any."""
        path, base = _applied(self._renamings, name), self._skeleton.model.base_model_prefix
        candidates = (f"{base}.{path}", path.removeprefix(f"{base}."), name)
        return path if path in self._paths else next((known for known in candidates if known in self._paths), path)

    def renamed(self, name: str) -> str:
        """Apply transformers' renamings to any name, whether or not the model has it."""
        return _applied(self._renamings, name)

    def saved(self, path: str) -> str:
        """The name that save_pretrained gives a tensor."""
        return _applied(self._reversed, path)

    def saved_module(self, path: str) -> str:
        return self.saved(f"{path}.weight").removesuffix(".weight")

    def saved_shapes(self, modules: Iterable[str]) -> dict[str, tuple[int, ...]]:
        """Return the tensors that save_pretrained writes of these modules, with any that it joins or splits."""
        from transformers.core_model_loading import revert_weight_conversion

        model = self._skeleton.model
        held = (item for path in modules for item in model.get_submodule(path).state_dict(prefix=f"{path}.").items())
        untied = {path: tensor for path, tensor in held if path not in model.all_tied_weights_keys}
        return {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, untied).items()}

    def converted(self, name: str) -> str | None:
        """The path of the tensor that from_pretrained makes from this one by more than renaming it."""
        path = _applied(self._renamings, name)
        results = (converter.rename_source_key(path) for converter in self._converters)
        return next((target for target, pattern in results if pattern is not None), None)

    def converter_of(self, path: str) -> Any:
        """What makes the tensor at `path` from stored ones, if it is not stored as it is."""
        return next((converter for converter, undo in self._undone if undo.rename_source_key(path)[1]), None)

    def is_ignored(self, name: str) -> bool:
        """Whether transformers skips a stored tensor without a warning."""
        return any(re.search(pattern, spelling) for pattern in self.ignored for spelling in (name, self.loaded(name)))


def _applied(renamings: list[Any], name: str) -> str:
    for renaming in renamings:
        name, _ = renaming.rename_source_key(name)
    return name
