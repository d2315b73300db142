"""Each module's weights against the source model's.

No one KL limit tells a broken module from coarse rounding, but the weights do. What solvers and
repairs may do without changing the function is undone first: factors folded into a norm or moved
across the inner channels, a rescaled residual stream, and zero padding.
"""

from math import log2, prod, sqrt
from typing import Any

import torch
from torch import Tensor

from quantgate.core.transfers import upload
from quantgate.model.inventory import MTP, UNUSED
from quantgate.model.layout import Place
from quantgate.model.rescaling import can_rescale_stream, is_projector
from quantgate.model.skeleton import leaf_of, parent_of
from quantgate.model.stored import StoredModel
from quantgate.report.schema import Finding
from quantgate.validate import limits
from quantgate.validate.static.block_weights import BlockComparison, Comparer, fit, relative_error
from quantgate.validate.static.weight_error import TINY, measure, slabs

TOKENS_AT_ONCE = 8192


class WeightComparison(Comparer):
    def __init__(self, model: StoredModel, source: StoredModel, device: torch.device) -> None:
        super().__init__(model, source, device)
        architecture, some = model.architecture, slice(TOKENS_AT_ONCE)
        self.residual_factor = 1.0
        if can_rescale_stream(architecture):
            rows = (side.tensor(f"{architecture.embedding}.weight", some) for side in (model, source))
            ours, theirs = (upload(part, device).float() for part in rows)
            self.residual_factor = float(fit(ours, theirs, dim=1).median())
            if architecture.embedding in model.schemes and self.residual_factor > 0:
                # Its rounding blurs the fit, and a repair's factor is a power of two.
                self.residual_factor = 2.0 ** round(log2(self.residual_factor))
        self._compare_outer()
        for index, _ in zip(model.prefetching(device), source.prefetching(device), strict=True):
            block = BlockComparison(model, source, device, index, self.residual_factor)
            self.errors += block.errors
            self.findings += block.findings
        self._compare_untouched()

    def table(self) -> list[dict[str, Any]]:
        return [vars(error) for error in self.errors]

    @property
    def predicted_error(self) -> float:
        """The root mean square over all linears' weights of the relative error that their schemes predict."""
        architecture = self.source.architecture
        sizes = {name: linear.inputs * linear.outputs for name, linear in architecture.linears()}
        outer = (item for item in architecture.outer_linears.items() if item[0] in self.model.schemes)
        sizes |= {name: prod(place.shape) for name, (_, place) in outer}
        squares = (
            sizes[error.module] * max(0, error.predicted**2 - limits.ROUNDING_ERROR**2)
            for error in self.errors
            if error.module in self.model.schemes and error.module in sizes
        )
        return sqrt(sum(squares) / sum(sizes.values()))

    def _compare_outer(self) -> None:
        architecture = self.model.architecture
        tables = [architecture.names.saved(f"{path}.weight") for path in architecture.skeleton.token_tables]
        folded_norm = architecture.analysis.final_norm if architecture.family else None
        for name in (name for name in architecture.outer_tensors if name != f"{folded_norm}.weight"):
            if name in tables:
                ours, theirs = (upload(side.tensor(name), self.device) for side in (self.model, self.source))
                factor = self.residual_factor if parent_of(name) == architecture.embedding else 1.0
                if scheme := self.model.schemes.get(parent_of(name)):
                    self.record(measure(parent_of(name), slabs(ours.T, theirs.T, factor), scheme))
                else:
                    self._compare_tokens(parent_of(name), ours, theirs, 1.0, factor)
                del ours, theirs
            else:
                self.compare_tensor(name)
        for name in architecture.outer_linears:
            if name == architecture.head:
                self._compare_head(folded_norm)
            else:
                self.record(measure(name, slabs(*self.weights(name)), self.model.schemes.get(name)))
            self.compare_bias(name, slice(None), 1)

    def _compare_tokens(
        self, module: str, ours: Tensor, theirs: Tensor, our_factor: Tensor | float, their_factor: Tensor | float
    ) -> None:
        """Row by row and channel by channel, since one of either is lost in the error of the whole table."""
        worst, by_channel = [], torch.zeros(2, ours.shape[1], device=ours.device)
        for our_rows, their_rows in zip(ours.split(TOKENS_AT_ONCE), theirs.split(TOKENS_AT_ONCE), strict=True):
            target = their_rows.float() * their_factor
            sizes, error = target.norm(dim=1), our_rows.float() * our_factor - target
            by_channel += torch.stack([error.norm(dim=0), target.norm(dim=0)]).square()
            # Rows of unused tokens can be small enough to vanish in fp16.
            worst.append(error.norm(dim=1) / sizes.clamp(min=0.01 * float(sizes.mean()) + TINY))
        errors, sizes = by_channel.sqrt()
        by_place = {"the row of token": torch.cat(worst), "channel": errors / (sizes + 0.01 * sizes.mean() + TINY)}
        for place, shares in by_place.items():
            value, number = shares.nan_to_num(torch.inf).max(0)
            if not value <= limits.MODULE_ERROR_RATIO * limits.ROUNDING_ERROR:
                return self.complain(module, f"is off by {float(value):.0%} in {place} {int(number)}")
        return None

    def _compare_head(self, norm: str | None) -> None:
        """Together with the norm before it, with which it may have traded factors."""
        architecture, (ours, theirs) = self.model.architecture, self.weights(head := self.model.architecture.head)
        ones = theirs.new_ones(len(theirs), dtype=torch.float32)
        gains = self.gains(norm, architecture.analysis.final_norm_offset) if norm else (ones, ones)
        if not isinstance(ours, Tensor):
            scaled = ((weight * gains[0][:, None], target) for weight, target in slabs(ours, theirs, gains[1][:, None]))
            self.record(measure(head, scaled, self.model.schemes[head]))
        else:
            is_same = torch.equal(ours, theirs.to(ours.dtype))
            self._compare_tokens(norm if norm and is_same else head, ours.T, theirs.T, *gains)

    def _compare_untouched(self) -> None:
        """Another tool may have quantized or dropped some. Those that both have must be the same, but for rounding."""
        ours = {tensor.path: name for name, tensor in self.model.inventory.untouched.items()}
        modules = {parent_of(path): parent_of(name) for path, name in ours.items()}
        for name, (part, path) in self.source.inventory.untouched.items():
            factor = self.residual_factor if is_projector(self.model.architecture, name) else 1
            module, shape = modules.get(parent_of(path)), self.source.tensors.headers[name].shape
            if part == UNUSED or module is None:
                continue
            if leaf_of(name) == "weight" and len(shape) == 2 and self.model.is_packed(module):
                self._compare_packed(module, upload(self.source.tensors.load(name), self.device).T, factor)
            elif path in ours:
                self._compare_plain(
                    parent_of(name), self.model.tensors.load(ours[path]), self.source.tensors.load(name), factor
                )
        if MTP in self.source.inventory.parts and MTP not in self.model.inventory.parts:
            message = "The source's MTP layers are missing, so speculative decoding with them will not work."
            self.findings.append(Finding(check="weights", severity="warn", message=message))

    def _compare_plain(self, module: str, found: Tensor, wanted: Tensor, factor: float) -> None:
        if found.shape != wanted.shape:
            self.complain(module, "has another shape")
        elif factor != 1 or not torch.equal(found, wanted.to(found.dtype)):
            target = wanted.double() * factor
            error = relative_error(found.double() - target, target, limits.ROUNDING_ERROR)
            if not error <= limits.ROUNDING_ERROR:
                self.complain(module, f"is off by {error:.0%}")

    def _compare_packed(self, module: str, wanted: Tensor, factor: float) -> None:
        place = Place.alone(module, len(wanted), wanted.shape[1], has_bias=False)
        if scheme := self.model.readable_scheme(place):
            self.record(measure(module, slabs(self.model.decoded(place, scheme, self.device), wanted, factor), scheme))
        else:
            self.complain(module, "is stored packed, in a shape or form that the config does not explain")
