"""Learns all that a config tells of a model, from transformers' skeleton, the self-check and a trace of each block."""

import json
import re
from collections.abc import Mapping, MutableMapping, Sized
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from quantgate.core.errors import QuantgateError, UnsupportedModel, one_line
from quantgate.model.run.attention import Span
from quantgate.model.run.replay import BlockReplay, Chunk, Earlier
from quantgate.model.structure.config import parse_config
from quantgate.model.structure.describe import BlockDescriber
from quantgate.model.structure.families import FAMILIES
from quantgate.model.structure.layout import INPUT, OUTPUT, BlockLayout, Site
from quantgate.model.structure.selfcheck import (
    SAMPLE_TOKENS,
    Mismatch,
    MockModel,
    exact_batching,
    is_close,
    sample,
    takes_padding,
)
from quantgate.model.structure.skeleton import KeyMapping, Skeleton, stored_tensors_of
from quantgate.model.structure.tracing import BlockGraph, SharedEntries, Value, is_norm, norm_offset, record_calls

# They change nothing in how a model is built.
UNREAD_KEYS = ("quantization_config", "auto_map")


def trace_model(stored_config: Mapping[str, Any], is_long: bool) -> "TracedModel":
    read = {key: value for key, value in stored_config.items() if key not in UNREAD_KEYS}
    return _traced(json.dumps(read), is_long)


@lru_cache(maxsize=16)
def _traced(config_text: str, is_long: bool) -> "TracedModel":
    config = parse_config(json.loads(config_text))
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return TracedModel(config, Skeleton(config, is_long))
    except (QuantgateError, MemoryError):
        raise
    except (Mismatch, NotImplementedError) as error:
        raise UnsupportedModel(config.model_type, one_line(error)) from error
    except Exception as error:  # A model's forward is a program, and can fail in any way.
        raise UnsupportedModel(config.model_type, f"its forward fails on text alone ({one_line(error)})") from error


class TracedModel:
    def __init__(self, config: Any, skeleton: Skeleton) -> None:
        self.config, self.skeleton, self.names = config, skeleton, KeyMapping(skeleton)
        self.family = FAMILIES.get(skeleton.text_config.model_type)
        self.block_names = [self._block_name(index) for index in range(len(skeleton.blocks))]
        self._require_separate_blocks()
        mock = MockModel(skeleton)
        self.batching = exact_batching(mock)
        self.result_forms, self.takes_padding = mock.result_forms, takes_padding(mock, self.batching)
        # The paths of the linears outside the blocks that the model calls, the head last.
        self.outer_linear_paths = [*mock.outer_linears, skeleton.head_path]
        self.layouts: list[BlockLayout] = []
        # The blocks that need more of earlier ones than the hidden state, such as their keys and values.
        self.dependent_blocks: set[int] = set()
        # Whether a block leaves anything for later ones in an argument that is no mapping.
        self.fills_containers = False
        replay = mock.replay(self.batching)
        self._trace(mock, replay)
        logits = mock.random("logits", (1, skeleton.vocabulary)) * 8
        finished = replay.finish_logits(logits.clone())
        self.vocabulary, self.finishes_logits = finished.shape[1], not torch.equal(finished, logits)
        self._require_known_experts()

    def _block_name(self, index: int) -> str:
        path = self.skeleton.block_path(index)
        return self.names.saved_module(f"{path}.module").removesuffix(".module")

    def _require_separate_blocks(self) -> None:
        tied = self.skeleton.model.all_tied_weights_keys
        blocks = self.skeleton.blocks
        if len(set(blocks)) < len(blocks) or any(path.startswith(f"{self.skeleton.blocks_path}.") for path in tied):
            raise NotImplementedError("its blocks share weights")
        for path, module in self.skeleton.outer_modules.items():
            for name in stored_tensors_of(module):
                if self.names.converter_of(f"{path}.{name}"):
                    raise NotImplementedError(f"transformers builds {path}.{name} from other tensors when it loads")

    def _require_known_experts(self) -> None:
        """Refuse experts in an unknown form. They would stay in 16 bits, and they are most of a model."""
        for layout in set(self.layouts):
            for name, tensor in layout.tensors.items():
                if len(tensor.shape) > 1 and re.search(r"experts\.|input_linear", name):
                    raise NotImplementedError(f"it keeps its experts in a form of its own, as in {name}")

    def _trace(self, mock: MockModel, replay: BlockReplay) -> None:
        tokens = sample(SAMPLE_TOKENS, self.skeleton.vocabulary)
        recorded = replay.record_sequences(tokens.tolist())
        self.hidden_shape = tuple(recorded.hidden.shape[2:])
        self.shared = SharedEntries(recorded)
        read_later = set()
        for index, call in recorded.calls.items():
            for earlier in (value for value in call.values() if isinstance(value, Earlier)):
                read_later.add(earlier.block)
                self.dependent_blocks.update(range(earlier.block + 1, index + 1))
        known: dict[Any, tuple[BlockGraph, BlockLayout]] = {}

        def step(chunk: Chunk, index: int, block: nn.Module) -> Tensor:
            filled = _container_sizes(chunk, index)
            output = chunk.call(index, block, chunk.hidden.clone())
            if filled != _container_sizes(chunk, index):
                self.fills_containers = True
                self.dependent_blocks.update(range(index + 1, len(mock.blocks)))
            self.shared.follow(chunk, index, block, output)
            kind = (_signature(self.skeleton.blocks[index]), index in read_later)
            if kind not in known or not known[kind][0].replays(block, index, chunk, output):
                graph = BlockGraph(block, index, chunk, is_divisible=index not in read_later)
                if not (graph.replays(block, index, chunk, output) and is_close(graph.output, output)):
                    raise Mismatch(f"block {index} gives another result each time that it runs")
                describer = BlockDescriber(
                    self.skeleton, self.names, self.family, index, self.block_names[index], graph
                )
                known[kind] = graph, describer.layout()
            self.layouts.append(known[kind][1])
            return output

        run_blocks = mock.stream.passing(step)
        finals: list[Tensor] = []
        outer = {path: replay.outer_model.get_submodule(path) for path in self.skeleton.outer_modules}
        timeline = record_calls(outer, lambda: finals.append(replay([Span(SAMPLE_TOKENS)], tokens, run_blocks)))
        self.dependent_blocks |= self.shared.dependent_blocks
        norms = [call for starts, call in timeline if not starts and is_norm(call)]
        last = norms[-1] if norms and norms[-1].outputs[0].memory == Value.of(finals[0]).memory else None
        # The head's input, and the norm that gives it with what that adds to its weight.
        self.final_norm = self.names.saved_module(last.path) if last else None
        self.final_norm_offset = norm_offset(last) if last and getattr(last.module, "weight", None) is not None else 0.0
        head = self.names.saved_module(self.skeleton.head_path)
        self.final_site = Site(self.final_norm, OUTPUT) if self.final_norm else Site(head, INPUT)


def _signature(block: nn.Module) -> tuple[Any, ...]:
    shapes = tuple((name, tuple(tensor.shape)) for name, tensor in block.state_dict().items())
    return shapes, tuple((path, type(module)) for path, module in block.named_modules())


def _container_sizes(chunk: Chunk, index: int) -> list[int]:
    """Return the sizes of the block's arguments that it could fill, other than mappings."""
    return [
        len(value)
        for value in chunk.calls[index].values()
        if isinstance(value, Sized) and not isinstance(value, Tensor | MutableMapping)
    ]
