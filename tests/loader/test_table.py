"""Holds quantgate's rules for vLLM against vLLM's own loader."""

from functools import cache
from itertools import chain, cycle, islice, product

import pytest

from quantgate.engines.loader.asking import question
from quantgate.engines.rules import Load, objections
from quantgate.model.structure.vllm_types import vllm_table

from cases import other_integers, uniform, with_exceptions, with_others_lists
from layouts import OUR_LAYOUTS
from samples import SAMPLES, sample

pytestmark = pytest.mark.loader
CARDS, TPS = ("sm80", "sm90", "sm100"), (1, 2, 8)
# Every pair of a card and a TP, in an order in which both change at each step.
SETTINGS = [(CARDS[step % 3], TPS[(step + step // 3) % 3]) for step in range(9)]
# Of the cases, the part that CI runs has one in so many.
THINNING = 5


@cache
def architectures(model_type):
    return [sample(model_type, changes) for changes in SAMPLES[model_type]]


def varied(spec):
    return chain(other_integers(spec), with_exceptions(spec), with_others_lists(spec))


def disagreement(loader, model, card, tp, dtype):
    """Rules about what comes after loading are left out, since a dry load cannot tell."""
    ours = [found for found in objections(Load.of(model, card, [dtype]), "vllm", tp) if not found.past_loading]
    refusals = [found for found in ours if found.decisive or found.is_inherited]
    with question(loader, model, is_planned=True) as asked:
        answer = asked.answer(tp, [dtype])
        # Some types have no attention for fp16, and then the gate too goes by what the loader says of bf16.
        answer = asked.answer(tp, ["bf16"]) if answer.doubt and dtype != "bf16" else answer
    if answer.doubt:
        # The loader fails on the unquantized model too, so the rules must have said no.
        return None if refusals else f"the rules say yes, and the loader cannot tell: {answer.doubt}"
    if answer.faults:
        return None if refusals else f"the rules say yes, but {answer.faults[0].reason}"
    return f"it loads, but by the rules {ours[0].reason}" if ours else None


def assert_agreement(loader_on, cases):
    found, count = [], 0
    for (name, model), (card, tp), dtype in cases:
        if model.schemes and dtype not in model.spec.refused_dtypes:
            count += 1
            if difference := disagreement(loader_on(card), model, card, tp, dtype):
                found.append(f"{name}, {card}, TP={tp}, {dtype}: {difference}")
    print(f"{count} loads were compared")
    assert count and not found, "\n".join(found)


def test_the_table_is_of_this_vllm_and_these_samples(loader_on):
    assert vllm_table().version == loader_on("sm90").version
    assert vllm_table().types.keys() == SAMPLES.keys()


@pytest.mark.parametrize("model_type", SAMPLES)
def test_a_part_of_the_cases(loader_on, model_type):
    """Each type begins at another case, card and TP, so that together they meet all."""
    spec, start = architectures(model_type)[0], list(SAMPLES).index(model_type)
    models = islice(chain(uniform(spec), varied(spec)), start % THINNING, None, THINNING)
    cases = zip(models, islice(cycle(SETTINGS), start, None), cycle(["bf16"]))
    assert_agreement(loader_on, cases)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", SAMPLES)
def test_every_layout_on_every_card_at_every_tp(loader_on, model_type):
    """A layout that quantgate only reads, and a type's further samples, get each card and each TP once."""
    first, *others = architectures(model_type)
    crossed = list(islice(uniform(first), len(OUR_LAYOUTS)))
    further = chain(islice(uniform(first), len(OUR_LAYOUTS), None), *map(uniform, others))
    thrice = zip((case for case in further for _ in CARDS), cycle(SETTINGS), cycle(["bf16"]))
    cases = chain(product(crossed, SETTINGS, ["bf16"]), thrice)
    assert_agreement(loader_on, cases)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", SAMPLES)
def test_exclusions_and_mixed_schemes(loader_on, model_type):
    models = (case for spec in architectures(model_type) for case in varied(spec))
    settings = islice(cycle(SETTINGS), list(SAMPLES).index(model_type), None)
    assert_agreement(loader_on, zip(models, settings, cycle(["bf16", "fp16"])))
