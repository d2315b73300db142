"""Describes a model's shape and names, from its config alone."""

import re
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import nn

from quantgate.model.run.linear import linear_size
from quantgate.model.structure.config import CONFIG_DTYPES, stated_dtype, with_text_settings
from quantgate.model.structure.families import PROJECTORS
from quantgate.model.structure.layout import BlockLayout, HeldTensor, LinearShape, WeightLocation
from quantgate.model.structure.skeleton import join, leaf_of, stored_tensors_of
from quantgate.model.structure.traced import TracedModel, trace_model
from quantgate.model.structure.tracing import Heads
from quantgate.model.structure.vllm_types import Layer, VllmType, vllm_table

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
# For a model whose config names no limit.
UNLIMITED_CONTEXT = 1 << 20


class ModelSpec(TracedModel):
    def __init__(self, config: Mapping[str, Any], is_long: bool = False) -> None:
        """Describe the model of a config. With `is_long`, any LongRoPE takes its long factors."""
        # Tracing takes seconds, so configs that build the same model share its result.
        vars(self).update(vars(trace_model(config, is_long)))
        self.stored_config, self.is_long = config, is_long
        self.text_config = self.config.get_text_config(decoder=True)
        self.projectors = PROJECTORS.get(self.config.model_type)
        self.num_layers, self.hidden_size = len(self.layouts), self.skeleton.hidden_size
        self.context = self._context()
        self.head = self.names.saved_module(self.skeleton.head_path)
        self.embedding = self.names.saved_module(self.skeleton.embedding_path)
        ties = self.skeleton.model.all_tied_weights_keys
        # By the name of a tensor that may be absent, the one that is used in its place.
        self.ties = {self.names.saved(copied): self.names.saved(original) for copied, original in ties.items()}
        self.tied = f"{self.head}.weight" in self.ties

    def _context(self) -> int:
        keys = ("max_position_embeddings", "max_seq_len", "max_target_positions")
        limits = [limit for key in keys if (limit := getattr(self.text_config, key, None) or 0) > 0][:1]
        for path, table in self.skeleton.outer_modules.items():
            # RoBERTa and its kin count positions from the one after their padding row.
            if isinstance(table, nn.Embedding) and "pos" in leaf_of(path) and table.padding_idx is not None:
                limits.append(table.num_embeddings - table.padding_idx - 1)
        return min(limits, default=UNLIMITED_CONTEXT)

    @property
    def class_name(self) -> str:
        return type(self.skeleton.model).__name__

    @property
    def names_its_class(self) -> bool:
        """Say whether `architectures` names the class that is run. A publisher may spell it with fewer underscores."""
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        classes = (self.class_name, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(self.config.model_type, self.class_name))
        spellings = [[spelling] for name in classes for spelling in (name, re.sub("_(?=[A-Z])", "", name))]
        return self.stored_config.get("architectures") in spellings

    @property
    def stored_dtype(self) -> str | None:
        return stated_dtype(self.stored_config)

    def config_naming(self, dtypes: list[str]) -> dict[str, Any]:
        """Return the stored config, with its dtype changed to one of `dtypes` if it is not among them."""
        names = sorted(CONFIG_DTYPES[dtype] for dtype in dtypes)
        # Older readers know only the second key.
        change = {} if self.stored_dtype in names else {"dtype": names[0], "torch_dtype": names[0]}
        return with_text_settings(self.stored_config, change) | change

    @property
    def in_vllm(self) -> VllmType | None:
        """Return what the table knows of the type. Under another class's name, vLLM would run other code."""
        known = vllm_table().types.get(self.config.model_type)
        return known if known and self.stored_config.get("architectures") in (None, [known.architecture]) else None

    @cached_property
    def known_engines(self) -> tuple[str, ...]:
        """Return the engines whose rules cover this model."""
        layers = (self.vllm_layer(name) for name, linear in self.linears() if not (linear.expert or linear.stays_dense))
        is_known = {
            "vllm": self.in_vllm and (self.in_vllm.refusal or all(layers)),
            "sglang": self.family and self.family.in_sglang and (self.projectors or self.text_config is self.config),
            "transformers": True,
        }
        return tuple(engine for engine in is_known if is_known[engine])

    @property
    def refused_dtypes(self) -> tuple[str, ...]:
        return self.in_vllm.refused_dtypes if self.in_vllm else ()

    def wraps(self, other: "ModelSpec") -> bool:
        """Say whether `other` is of the type of the text model inside this one."""
        return self.config.model_type != other.config.model_type == self.text_config.model_type

    def block_name(self, index: int) -> str:
        return self.block_names[index]

    def blocks(self) -> Iterator[tuple[str, BlockLayout]]:
        return zip(self.block_names, self.layouts, strict=True)

    def linears(self) -> Iterator[tuple[str, LinearShape]]:
        """Yield the linears of all blocks, in the order in which they run."""
        return (
            (f"{prefix}.{name}", linear) for prefix, layout in self.blocks() for name, linear in layout.linears.items()
        )

    def quantizable_linears(self) -> Iterator[tuple[str, LinearShape]]:
        return ((name, linear) for name, linear in self.linears() if not linear.stays_dense)

    @property
    def distinct_linears(self) -> list[LinearShape]:
        """Return the quantizable linears of each kind of block, once."""
        layouts = dict.fromkeys(self.layouts)
        return [linear for layout in layouts for linear in layout.linears.values() if not linear.stays_dense]

    @cached_property
    def attentions(self) -> dict[str, Heads]:
        """Return the attention modules that run through `attend`, with their heads."""
        return {
            f"{prefix}.{name}": heads for prefix, layout in self.blocks() for name, heads in layout.attentions.values()
        }

    @property
    def caches_keys_and_values(self) -> bool:
        """Say whether engines cache what `attend` is given.

        For DeepSeek's attention they cache a latent in its place.
        """
        return bool(self.attentions) and not getattr(self.text_config, "kv_lora_rank", None)

    @cached_property
    def fused_with(self) -> dict[str, list[str]]:
        """Return, for each linear that engines join with others, all of those that read its input."""
        members: dict[tuple[str, str], list[str]] = {}
        for name, linear in (item for item in self.linears() if item[1].fused):
            prefix = name.removesuffix(linear.name)
            members.setdefault((f"{prefix}{linear.fused}", linear.group), []).append(name)
        return {name: names for names in members.values() for name in names}

    @cached_property
    def outer_linears(self) -> dict[str, tuple[str, WeightLocation]]:
        """Return the head and any other linears outside the blocks, each with its path and location."""
        linears = {}
        for path in self.outer_linear_paths:
            module, name = self.skeleton.model.get_submodule(path), self.names.saved_module(path)
            linears[name] = path, WeightLocation.alone(name, *linear_size(module) or (0, 0), module.bias is not None)
        return linears

    @cached_property
    def outer_tensors(self) -> dict[str, HeldTensor]:
        """Return all other tensors outside the blocks, but for those of towers."""
        return {
            self.names.saved(join(owner, name)): HeldTensor(
                join(owner, name), tuple(tensor.shape), tensor.is_floating_point()
            )
            for owner, module in self.skeleton.outer_modules.items()
            if owner not in self.outer_linear_paths
            for name, tensor in stored_tensors_of(module).items()
        }

    @property
    def embedding_location(self) -> WeightLocation:
        """Return where the files keep the embedding if it is packed, which is as they keep a head."""
        rows, width = self.outer_tensors[f"{self.embedding}.weight"].shape
        return WeightLocation.alone(self.embedding, width, rows, has_bias=False)

    @cached_property
    def tower_sizes(self) -> dict[str, tuple[int, int]]:
        """Return the inputs and outputs of each linear of the towers."""
        model = self.skeleton.model
        modules = (
            item for tower in self.skeleton.towers for item in model.get_submodule(tower).named_modules(prefix=tower)
        )
        return {self.names.saved_module(path): size for path, module in modules if (size := linear_size(module))}

    def held_tensors(self) -> dict[str, HeldTensor]:
        """Return embeddings, norms, routers and the like, which are never quantized."""
        inner = {f"{prefix}.{name}": held for prefix, layout in self.blocks() for name, held in layout.tensors.items()}
        return self.outer_tensors | inner

    def dense_locations(self) -> dict[str, WeightLocation]:
        """Return where transformers saves each linear of the unquantized model."""
        locations = {name: location for name, (_, location) in self.outer_linears.items()}
        for prefix, layout in self.blocks():
            stacked = {experts.path for experts in layout.experts if experts.saved_stacked}
            for name, linear in layout.linears.items():
                location = linear.stacked if linear.stacked and linear.path in stacked else linear.location
                locations[f"{prefix}.{name}"] = location.within(prefix)
        return locations

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return what transformers saves of the unquantized text model."""
        shapes = {name: held.shape for name, held in self.held_tensors().items()}
        for location in self.dense_locations().values():
            shapes[location.weight] = location.stored_shape
            shapes |= {location.bias: location.shape[:-1]} if location.bias else {}
        return {name: shape for name, shape in shapes.items() if name not in self.ties}

    def raw_linears(self) -> dict[str, bool]:
        """Return the weights that the model's own code multiplies, as routers do, and which are an `nn.Linear`."""
        inner = {
            f"{prefix}.{name}": isinstance(block.get_submodule(path), nn.Linear)
            for (prefix, layout), block in zip(self.blocks(), self.skeleton.blocks, strict=True)
            for name, path in layout.raw_linears.items()
        }
        outer = (item for item in self.skeleton.outer_modules.items() if item[0] not in self.outer_linear_paths)
        return inner | {self.names.saved_module(path): True for path, module in outer if isinstance(module, nn.Linear)}

    def untouched_modules(self) -> dict[str, str]:
        """Return the paths of towers and MTP layers, each with the part that every engine's name for it has."""
        modules = {path: leaf_of(path) for path in self.skeleton.towers}
        modules |= {"mtp": "mtp"} if any("mtp" in pattern for pattern in self.names.ignored) else {}
        for index in range(self.num_layers, self.num_layers + self._mtp_layers):
            modules[self.skeleton.block_path(index)] = f"{leaf_of(self.skeleton.blocks_path)}.{index}"
        return modules

    @property
    def _mtp_layers(self) -> int:
        """Count the MTP layers that the files number on from the model's own blocks."""
        count = getattr(self.text_config, "num_nextn_predict_layers", 0)
        return min(count, self.num_layers) if isinstance(count, int) else 0

    def path_of(self, module: str) -> str:
        return self.names.loaded(f"{module}.weight").removesuffix(".weight")

    @cached_property
    def _stored_modules(self) -> dict[str, str]:
        return {name: name.removesuffix(linear.name) + linear.location.module for name, linear in self.linears()}

    def stored_module(self, name: str) -> str:
        """Return the module that holds a linear in the files, alone or with others."""
        return self._stored_modules.get(name, name)

    def vllm_layer(self, module: str) -> Layer | None:
        """Return the layer that vLLM loads a module of the files into, if the table knows."""
        layer = self.in_vllm.layer_of(self.stored_module(module)) if self.in_vllm else None
        if layer and layer.may_be_alone and len(self.fused_with.get(module, ())) == 1:
            return replace(layer, name=layer.unfused_name, members=(), member="")
        return layer

    def served_name(self, module: str) -> str:
        """Return what vLLM calls a module of the files, before it joins any.

        For an expert's, it is the first expert's.
        """
        return layer.unfused_name if (layer := self.vllm_layer(module)) else module

    def spellings(self, module: str) -> list[str]:
        return list(dict.fromkeys((module, self.path_of(module), self.served_name(module))))

    @property
    def widest_input(self) -> int:
        return max(linear.inputs for linear in self.distinct_linears)

    @property
    def sparsity(self) -> float:
        """Return the tokens that pass a block for each that reaches a given expert."""
        ratios = (experts.form.count / experts.chosen for layout in set(self.layouts) for experts in layout.experts)
        return max(ratios, default=1)

    @cached_property
    def weight_count(self) -> int:
        """Count the weights in the linears of all blocks."""
        return sum(linear.inputs * linear.outputs for _, linear in self.linears())

    @property
    def parameter_count(self) -> int:
        towers = (self.skeleton.model.get_submodule(path).state_dict().values() for path in self.skeleton.towers)
        return sum(map(prod, self.tensor_shapes().values())) + sum(t.numel() for tower in towers for t in tower)

    @property
    def hidden_features(self) -> int:
        """Count the values that each token has between blocks."""
        return prod(self.hidden_shape)

    def kv_features(self, ranks: int = 1) -> int:
        """Return what a rank caches for each token."""
        return sum(2 * heads.size * heads.kv // min(ranks, heads.kv) for heads in self.attentions.values())

    def size(self, key: str) -> int:
        """Return a size of the config that padding may change."""
        return next(iter(self.attentions.values())).size if key == "head_dim" else getattr(self.text_config, key)

    def resized(self, sizes: Mapping[str, int]) -> "ModelSpec":
        return ModelSpec(with_text_settings(self.stored_config, sizes), self.is_long)

    def as_if_resized(self, sizes: Mapping[str, int]) -> "ModelSpec":
        """Return a quick likeness of `resized`, in which only the linears' sizes and the heads are right."""

        def resize(linear: LinearShape) -> LinearShape:
            old, new, heads = 1, 1, linear.heads
            if heads and "num_attention_heads" in sizes:
                old, heads = heads.kv if linear.by_kv_heads else heads.query, new_heads(heads)
                new = heads.kv if linear.by_kv_heads else heads.query
            elif linear.width_key and linear.width_key in sizes:
                old, new = self.size(linear.width_key), sizes[linear.width_key]
            if linear.writes:
                return replace(linear, inputs=linear.inputs * new // old, heads=heads)
            return replace(linear, outputs=linear.outputs * new // old, heads=heads)

        def new_heads(heads: Heads) -> Heads:
            return Heads(
                sizes.get("num_attention_heads", heads.query), sizes.get("num_key_value_heads", heads.kv), heads.size
            )

        layouts = {
            layout: replace(layout, linears={name: resize(linear) for name, linear in layout.linears.items()})
            for layout in set(self.layouts)
        }
        other = copy(self)
        other.layouts = [layouts[layout] for layout in self.layouts]
        other.attentions = {name: new_heads(heads) for name, heads in self.attentions.items()}
        return other
