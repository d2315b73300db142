"""Defines the values of `device`, and what we assume of the cards that `plan` knows by name."""

from typing import NamedTuple

AUTO, CPU, CUDA = DEVICES = ("auto", "cpu", "cuda")
ENGINE_TITLES = {"vllm": "vLLM", "sglang": "SGLang", "transformers": "transformers"}
# Those whose code is known to take a negative scale as it is, in weight-only integers.
READS_SIGNED_SCALES = ("vllm", "transformers")
# The values of `validate.loader` that are no path.
AUTO_LOADER, NO_LOADER = "auto", "none"


class Card(NamedTuple):
    """Holds a card's figures from its maker's data sheet. TFLOPS are dense, with sums in fp32."""

    title: str
    capability: tuple[int, int]
    # What is free once a process has opened the card.
    gib: int
    fp32_tflops: float
    tf32_tflops: float
    fp16_tflops: float
    terabytes_per_second: float


CARDS = {
    "a100": Card("A100", (8, 0), 78, 19.5, 156, 312, 2.04),
    "a100-40gb": Card("A100 40GB", (8, 0), 39, 19.5, 156, 312, 1.56),
    "a10": Card("A10", (8, 6), 22, 31.2, 62.5, 125, 0.6),
    "a6000": Card("RTX A6000", (8, 6), 47, 38.7, 77.4, 155, 0.77),
    "rtx3090": Card("RTX 3090", (8, 6), 23, 35.6, 35.6, 71, 0.94),
    "l40s": Card("L40S", (8, 9), 44, 91.6, 183, 362, 0.86),
    "l4": Card("L4", (8, 9), 22, 30.3, 60, 121, 0.3),
    "rtx4090": Card("RTX 4090", (8, 9), 23, 82.6, 82.6, 165, 1.01),
    "h100": Card("H100", (9, 0), 78, 67, 495, 989, 3.35),
    "h200": Card("H200", (9, 0), 139, 67, 495, 989, 4.8),
    "b200": Card("B200", (10, 0), 177, 75, 1100, 2250, 7.7),
    "rtx5090": Card("RTX 5090", (12, 0), 31, 105, 105, 210, 1.79),
}


def nearest_card(capability: tuple[int, int], gib: float) -> Card:
    """Return the listed card that is most like one of this compute capability and memory."""

    def distance(card: Card) -> tuple[int, float]:
        return abs(10 * (card.capability[0] - capability[0]) + card.capability[1] - capability[1]), abs(card.gib - gib)

    return min(CARDS.values(), key=distance)
