"""Chooses each fused module's bits, group size and zero points, for the least predicted KL within a size."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import cached_property
from math import ceil

from quantgate.checkpoint.scheme import Scheme
from quantgate.quantize.knapsack import Option, choose_options, frontier
from quantgate.quantize.plan import SchemePlan, fused_modules
from quantgate.quantize.prediction import Predictions
from quantgate.quantize.settings import EMBEDDING, HEAD
from quantgate.quantize.sizes import FileSizes
from quantgate.report.schema import FitRecord

# For each weight with its scales, and for the whole model. docs/internals/thresholds.md has the measurements.
LEAST_BITS, MOST_PREDICTED_KL = 2.5, 0.3
CURVE_POINTS = 40


class Fitter:
    """Fits the modules that a plan leaves open. `predictions` has the KL of each one's options."""

    def __init__(self, plan: SchemePlan, sizes: FileSizes, predictions: Predictions) -> None:
        self._plan, self._sizes, self._members = plan, sizes, fused_modules(sizes.spec)
        self._options: dict[str, dict[Option, Scheme]] = {}
        for name, members in (item for item in self._members.items() if item[1][0] in plan.options):
            losses = predictions[name]
            # What no gradient reaches, such as an indexer, may still matter on other text. It stays near the recipe.
            schemes = plan.options[members[0]] if any(losses.values()) else [_nearest(plan.main, losses)]
            self._options[name] = {Option(sizes.packed(members, one), losses[one]): one for one in schemes}
        self._items = list(map(list, self._options.values()))
        least = {name: options[min(options)] for name, options in self._options.items()}
        total = sizes.total(plan.schemes | {module: least[name] for name in least for module in self._members[name]})
        # The bytes of all that there is no choice about.
        self._rest = total - sum(min(options).size for options in self._items)

    @cached_property
    def _curve(self) -> list[Option]:
        return [Option(size + self._rest, loss) for size, loss in frontier(self._items)]

    @cached_property
    def least_bytes(self) -> int:
        """Return the size below which nothing is tried, whatever the predictions."""
        weights = sum(self._sizes.weights(self._members[name]) for name in self._options)
        return min(max(self._rest + ceil(LEAST_BITS * weights / 8), self._curve[0].size), self._curve[-1].size)

    def bytes_for(self, most_kl: float) -> int:
        """Return the least size at which the choice has at most this predicted KL, or else the largest."""

        def suffices(size: int) -> bool:
            return sum(option.loss for option in choose_options(self._items, size - self._rest)) <= most_kl

        enough = next((size for size, loss in self._curve if loss <= most_kl), self._curve[-1].size)
        too_small = max(size for size in (0, *(point.size for point in self._curve)) if size < enough)
        sizes = range(max(too_small, self.least_bytes), enough)
        return sizes.start + bisect_left(sizes, True, key=suffices)

    def choose(self, budget: int) -> FitRecord:
        """`budget` must be at least `least_bytes`."""
        chosen = dict(zip(self._options, choose_options(self._items, budget - self._rest), strict=True))
        blocks = {
            f"{prefix}.{name}": index
            for index, (prefix, layout) in enumerate(self._sizes.spec.blocks())
            for name in layout.linears
        }
        return {
            "budget_bytes": budget,
            "bytes": self._rest + sum(option.size for option in chosen.values()),
            "predicted_kl": sum(option.loss for option in chosen.values()),
            "curve": self._thinned_curve(),
            "modules": [
                {
                    "name": name,
                    "block": blocks.get(self._members[name][0]),
                    "weights": self._sizes.weights(self._members[name]),
                    "bytes": option.size,
                    "predicted_kl": option.loss,
                }
                for name, option in chosen.items()
            ],
            "exceptions": _as_exceptions({name: self._options[name][chosen[name]] for name in chosen}, self._plan.main),
        }

    def _thinned_curve(self) -> list[list[float]]:
        points = [point for point in self._curve if point.size >= self.least_bytes]
        kept = {*points[:: ceil(len(points) / CURVE_POINTS)], points[-1]}
        return [[size, loss] for size, loss in sorted(kept)]


def _nearest(main: Scheme, schemes: Iterable[Scheme]) -> Scheme:
    bits = max(main.bits, 4)
    return min(
        schemes,
        key=lambda one: (one.bits < bits, abs(one.bits - bits), one.group_size != main.group_size, one.sym != main.sym),
    )


def _as_exceptions(schemes: Mapping[str, Scheme], main: Scheme) -> dict[str, list[str]]:
    """Name what differs from the recipe. The head and the embedding are quantized only if they are named."""
    return {
        key: [
            f"{name}:{str(getattr(scheme, key)).lower()}"
            for name, scheme in schemes.items()
            if getattr(scheme, key) != getattr(main, key) or (key == "bits" and name in (HEAD, EMBEDDING))
        ]
        for key in ("bits", "group_size", "sym")
    }


def guessed_predictions(plan: SchemePlan, sizes: FileSizes) -> Predictions:
    """Return what stands for a measurement until there is one, as if all weights mattered alike."""

    def error(scheme: Scheme) -> float:
        return (1 + 0.2 * scheme.sym) * scheme.group_length(1 << 13) ** 0.25 / scheme.top_code**2

    open_modules = (item for item in fused_modules(sizes.spec).items() if item[1][0] in plan.options)
    counts = ((name, plan.options[members[0]], sizes.weights(members)) for name, members in open_modules)
    return {name: {scheme: count * error(scheme) for scheme in schemes} for name, schemes, count in counts}
