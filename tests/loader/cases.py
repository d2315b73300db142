"""The checkpoints that the table is held against, for one model. Each function yields names and planned models."""

import re
from collections import defaultdict
from dataclasses import replace

from quantgate.checkpoint.formats.compressed import KV_CACHE_ARGUMENTS
from quantgate.checkpoint.scheme import preset
from quantgate.engines.vllm_reading import layout_name, unpackable

from layouts import COMPRESSED, LAYOUTS, can_hold, integers, planned

WRITTEN = ("gptq", "awq", COMPRESSED)
OTHER_INTEGERS = (
    integers("gptq", bits=8, group_size=128),
    integers("gptq", group_size=-1),
    integers("gptq", group_size=16),
    integers("gptq", sym=False),
    integers("awq", group_size=128),
    integers("awq", group_size=-1),
    integers("awq", group_size=256),
    integers(COMPRESSED, group_size=128),
    integers(COMPRESSED, group_size=-1),
    integers(COMPRESSED, group_size=16),
    integers(COMPRESSED, bits=8, sym=False),
    integers(COMPRESSED, bits=3),
)


def kinds_of(spec, scheme):
    """Return the names of the linears that can be in this scheme, by what they are joined into in any block."""
    kinds = defaultdict(dict)
    for name, linear in spec.quantizable_linears():
        if not (layer := spec.vllm_layer(name)) or layer.packs:
            kinds[linear.fused or linear.name][name] = linear
    return [list(kind) for kind in kinds.values() if all(can_hold(scheme, linear) for linear in kind.values())]


def everywhere(spec, scheme):
    """As `quantize` does, it leaves out an indexer's linear that vLLM refuses, which would hide all other faults."""
    schemes = {name: scheme for kind in kinds_of(spec, scheme) for name in kind}
    refused = unpackable(spec, schemes)
    return {name: scheme for name in schemes if not (name in refused and "indexer" in name)}


def uniform(spec):
    for method, scheme in LAYOUTS:
        yield layout_name(method, scheme), planned(spec, method, scheme, everywhere(spec, scheme))


def other_integers(spec):
    for scheme in OTHER_INTEGERS:
        name = f"{layout_name(scheme.format, scheme)}, {scheme.bits} bits in groups of {scheme.group_size}"
        yield name, planned(spec, scheme.format, scheme, everywhere(spec, scheme))


def with_exceptions(spec):
    """As `modules.*` makes them."""
    for format in WRITTEN:
        main = integers(format)
        kinds, schemes = kinds_of(spec, main), everywhere(spec, main)
        for kind in (kinds[0], kinds[-1]):
            kept = dict.fromkeys(schemes.keys() - kind, main)
            yield f"{format} without {kind[0]}", planned(spec, format, main, kept)
            if format != "awq":
                wider = schemes | dict.fromkeys(kind, replace(main, bits=8))
                yield f"{format} with {kind[0]} in 8 bits", planned(spec, format, main, wider)
    main, narrow = preset("FP8_DYNAMIC", COMPRESSED), preset("NVFP4A16", COMPRESSED)
    schemes = everywhere(spec, main) | dict.fromkeys(kinds_of(spec, narrow)[-1], narrow)
    yield "FP8 and NVFP4", planned(spec, COMPRESSED, main, schemes)
    if spec.caches_keys_and_values:
        cached = planned(spec, COMPRESSED, main, schemes, lambda own: own | {"kv_cache_scheme": KV_CACHE_ARGUMENTS})
        yield "an FP8 KV cache", cached


def with_others_lists(spec):
    """As other tools write them, and as they get them wrong."""
    main = integers(COMPRESSED)
    first = kinds_of(spec, main)[0]
    schemes = dict.fromkeys(everywhere(spec, main).keys() - first, main)
    files = planned(spec, COMPRESSED, main, schemes)
    towers = list(files.inventory.tower_linears())
    unpacked = (spec.stored_module(name) for name, _ in spec.linears() if name not in schemes)
    left = [*dict.fromkeys(unpacked), *spec.outer_linears]
    routers = list(spec.raw_linears())
    paths = [spec.path_of(name) for name in (*left, *routers, *towers)]
    lists = {
        "the files' names": [*left, *routers, *towers],
        "transformers' names": paths,
        "patterns of transformers' names": [f"re:{re.escape(path)}$" for path in paths],
        "no routers": [*left, *towers],
        "no towers": [*left, *routers],
        "one name less": [*left[1:], *routers, *towers],
    }
    for name, ignore in lists.items():
        edited = planned(spec, COMPRESSED, main, schemes, lambda own, ignore=ignore: own | {"ignore": ignore})
        yield f"a list with {name}", edited
    for format, key in (("gptq", "dynamic"), ("awq", "modules_to_not_convert")):
        kept = dict.fromkeys(schemes.keys() & everywhere(spec, integers(format)), integers(format))
        unlisted = planned(spec, format, integers(format), kept, lambda own, key=key: own | {key: None})
        yield f"{format} with no list", unlisted
    for method, scheme in LAYOUTS:
        if method not in WRITTEN and scheme.name in ("FP8", "W4A16"):
            kept = dict.fromkeys(everywhere(spec, scheme).keys() - first, scheme)
            yield f"{method} without {first[0]}", planned(spec, method, scheme, kept)
    if not spec.tied:

        def with_head(own):
            own["config_groups"]["group_0"]["targets"].append("re:.*head$")
            return own | {"ignore": [name for name in own["ignore"] if not name.endswith("head")]}

        yield "a packed head", planned(spec, COMPRESSED, main, schemes | {spec.head: main}, with_head)
