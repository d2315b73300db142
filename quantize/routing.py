"""Which calibration tokens each expert is solved on."""

from collections.abc import Iterator

import torch
from torch import Tensor

from quantgate.core.device import download
from quantgate.model.run.experts import nearest_tokens, routes
from quantgate.model.structure.layout import ExpertsShape
from quantgate.quantize.activations import EXPERT_INPUTS, CalibrationStream
from quantgate.quantize.stacks import BATCH_VALUES
from quantgate.quantize.sublayers import OpenSublayer


class Routing:
    """Making one runs the router, and stores the experts' inputs."""

    def __init__(self, opened: OpenSublayer, stack: ExpertsShape, activations: CalibrationStream) -> None:
        self._activations, self._experts, count = activations, opened.block.experts[stack.name], stack.form.count
        self._tokens: list[list[Tensor]] = []
        for batch, tokens in activations.passes():
            x, choices, weights = opened.arguments(stack.linears[0][0], tokens)
            activations.write(batch, EXPERT_INPUTS, x)
            choices, weights = download([choices, weights])
            self._tokens.append([route.tokens for route in routes(choices, weights, count)])
        chosen = torch.tensor([sum(len(tokens[number]) for tokens in self._tokens) for number in range(count)])
        # With fewer tokens than inputs, a Hessian knows nothing of some directions.
        wanted = min(activations.tokens, max(stack.form.up.inputs, stack.form.down.inputs))
        totals = enumerate(activations.world.sum_(chosen).tolist())
        starved = {number: total for number, total in totals if total < wanted}
        self.starved = {f"{opened.prefix}.{stack.name}.{number}": total for number, total in starved.items()}
        if starved:
            for routed, (_, tokens) in zip(self._tokens, activations.passes(), strict=True):
                rows = len(opened.inputs(stack.linears[0][0], tokens))
                probabilities = self._experts.probabilities(rows).cpu()
                for number in starved:
                    nearest = nearest_tokens(probabilities, number, -(-wanted * rows // activations.tokens))
                    routed[number] = torch.cat([routed[number], nearest]).unique()

    def inputs(self, numbers: range) -> Iterator[tuple[int, Tensor]]:
        """Experts' numbers with some of their inputs. Batches are joined, since one gives an expert few tokens."""
        waiting: list[tuple[Tensor, ...]] = []
        batches, values = self._activations.batches, 0
        for batch, routed in zip(batches, self._tokens, strict=True):
            tokens = [routed[number] for number in numbers]
            rows = self._activations.rows(batch, EXPERT_INPUTS, torch.cat(tokens))
            waiting.append(rows.split(list(map(len, tokens))))
            if (values := values + rows.numel()) >= BATCH_VALUES[rows.device.type] or batch is batches[-1]:
                joined = zip(numbers, map(torch.cat, zip(*waiting, strict=True)), strict=True)
                yield from ((number, x) for number, x in joined if len(x))
                waiting, values = [], 0

    def inners(self, numbers: range) -> Iterator[tuple[int, Tensor]]:
        """The same for the experts' last linears."""
        return ((number, self._experts.experts[number].inner(x)) for number, x in self.inputs(numbers))
