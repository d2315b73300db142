"""Writes the table of vLLM's types from its own loader. Arguments: its Python, then any types to redo."""

import json
import multiprocessing
import re
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import transformers

from quantgate.engines.loader.asking import question
from quantgate.engines.loader.process import started
from quantgate.engines.rules import Load, objections
from quantgate.engines.vllm_reading import layout_name
from quantgate.model.storage.planned import planned_model, write_without_values
from quantgate.model.structure import traced
from quantgate.model.structure.spec import ModelSpec
from quantgate.model.structure.vllm_types import TABLE, read_type, starred, vllm_table

from cases import kinds_of
from layouts import COMPRESSED, LAYOUTS, SIDE_FILES, planned
from samples import SAMPLES, sample

H100 = 90
EXCLUDES_ALL = {
    COMPRESSED: {"ignore": ["re:.*"]},
    "gptq": {"dynamic": {"-:.*": {}}},
    "awq": {"modules_to_not_convert": [".", "_"]},
    "modelopt": {"ignore": ["*"]},
}
# These two have no way to exclude everything.
TREATED_ALIKE = {"gptq": "auto-round", "modelopt": "fp8"}


def outcome_of(loader, model, **options):
    with tempfile.TemporaryDirectory() as folder:
        return loader.load(write_without_values(model, Path(folder)), **options)


def layers_of(model, tensors):
    """Yield each stored linear and embedding with vLLM's layer for it."""
    spec, headers = model.spec, model.tensors.headers
    weights = {name.removesuffix(".weight"): name for name, header in headers.items() if len(header.shape) == 2}
    weights = {module: name for module, name in weights.items() if module != name}
    turns = {}
    for prefix, layout in spec.blocks():
        for names in (names for experts in layout.experts for names in experts.linears):
            weights |= {f"{prefix}.{name}": model.locations[f"{prefix}.{name}"].weight for name in names}
            turns |= {f"{prefix}.{name}": turn for turn, name in enumerate(names)}
    for module, name in weights.items():
        if layer := tensors.get(headers[name].key):
            members, leaf = layer["members"], module.rpartition(".")[2]
            member = members[turns[module]] if module in turns else leaf if leaf in members and members[1:] else ""
            parent, _, served = layer["name"].rpartition(".")
            if not members and served != leaf and f"{module.rpartition('.')[0]}.{served}" in weights:
                # It is added to a sibling's layer while that is loaded, and has none of its own to be packed in.
                layer = layer | {"name": f"{parent}.{leaf}", "packs": False}
            yield module, layer | {"member": member}


def collapsed(layers):
    """One entry stands for all blocks. Only where a number is a part of the name does each keep its own."""
    kinds = defaultdict(dict)
    for module, layer in layers:
        kinds[starred(module)].setdefault(json.dumps(layer | {"name": starred(layer["name"])}), []).append(
            (module, layer)
        )
    for key, variants in kinds.items():
        fused = [json.loads(variant) for variant in variants if json.loads(variant)["member"]]
        keeps_numbers = all(
            re.findall(r"\.(\d+)\b", layer["name"])
            == re.findall(r"\.(\d+)\b", module)[: starred(layer["name"]).count("*")]
            for found in variants.values()
            for module, layer in found
        )
        if keeps_numbers and len(variants) == 1:
            yield key, json.loads(next(iter(variants)))
        elif keeps_numbers and len(variants) == 2 and len(fused) == 1:
            yield key, fused[0] | {"may_be_alone": True}
        else:
            yield from (item for found in variants.values() for item in found)


def described(loader, spec, method):
    """Load it unquantized, under a config of this method that excludes everything."""
    scheme = next(scheme for name, scheme in LAYOUTS if name == method)
    model = planned(spec, method, scheme, {}, lambda own: own | EXCLUDES_ALL[method])
    outcome = outcome_of(loader, model, tp=2, dtype="bfloat16", describe=True)
    return outcome, dict(layers_of(model, outcome.layers.get("tensors", {})))


def structure(loader, architectures):
    entry, layers = {"architecture": architectures[0].stored_config["architectures"][0]}, []

    def error_of(spec, tp, dtype):
        return outcome_of(loader, planned_model(SIDE_FILES, spec, {}), tp=tp, dtype=dtype).error or ""

    if refusal := error_of(architectures[0], 1, "bfloat16"):
        return entry | {"refusal": refusal[:300]}
    for spec in architectures:
        found = {method: described(loader, spec, method) for method in EXCLUDES_ALL}
        assert not found[COMPRESSED][0].error, f"{entry['spec']}: {found[COMPRESSED][0].error}"
        entry["renamings"] = found[COMPRESSED][0].layers["renamings"]
        for module in found[COMPRESSED][1]:
            by_method = {method: own[module] for method, (_, own) in found.items() if module in own}
            layer = next((own for own in by_method.values() if own["packs"]), by_method[COMPRESSED])
            methods = [method for method, own in by_method.items() if layer["packs"] and not own["packs"]]
            layers.append((module, layer | {"not_in": [*methods, *filter(None, map(TREATED_ALIKE.get, methods))]}))
    entry["refused_dtypes"] = ["fp16"] * ("does not support float16" in error_of(architectures[0], 1, "float16"))
    if tower := (config := architectures[0].stored_config).get("vision_config"):
        key = "num_heads" if "num_heads" in vars(architectures[0].config.vision_config) else "num_attention_heads"
        odd = ModelSpec(config | {"vision_config": tower | {key: 1, "num_key_value_heads": 1}})
        entry["splits_tower_heads"] = bool(error_of(odd, 2, "bfloat16") and not error_of(odd, 1, "bfloat16"))
    return entry | {"layers": dict(collapsed(layers))}


def fault_of(loader, spec, method, scheme, kinds):
    """Return what the loader objects to and the rules do not, with these kinds of linear packed. False if they do."""
    model = planned(spec, method, scheme, {name: scheme for kind in kinds for name in kind})
    ours = objections(Load.of(model, f"sm{H100}", ["bf16"]), "vllm", 1)
    if any(objection.decisive and not objection.past_loading for objection in ours):
        return False
    with question(loader, model, is_planned=True) as asked:
        answer = asked.answer(1, ["bf16"])
    if answer.doubt:
        print(f"  {spec.config.model_type}, {layout_name(method, scheme)}: {answer.doubt}", flush=True)
    return answer.faults[0] if answer.faults else None


def refusals(loader, spec):
    """Yield the linears that do not load in a layout, with its name and the reason."""
    for method, scheme in LAYOUTS:
        kinds = kinds_of(spec, scheme)
        probe = partial(fault_of, loader, spec, method, scheme)
        if not kinds or probe(kinds) is None:
            continue
        faults = {number: fault for number, kind in enumerate(kinds) if (fault := probe([kind]))}
        # Some linears fail only while another is packed too.
        if fault := probe([kind for number, kind in enumerate(kinds) if number not in faults]):
            faults |= {number: fault for number, kind in enumerate(kinds) if fault.module in kind}
        yield from ((kinds[number], layout_name(method, scheme), starred(own.reason)) for number, own in faults.items())


def install(model_type, entry):
    vllm_table().types[model_type] = read_type(entry)
    traced._traced.cache_clear()


def survey(model_type):
    vllm_table().types.pop(model_type, None)
    architectures = [sample(model_type, changes) for changes in SAMPLES[model_type]]
    install(model_type, entry := structure(LOADER, architectures))
    for spec in [ModelSpec(own.stored_config) for own in architectures] if "layers" in entry else ():
        for linears, layout, reason in refusals(LOADER, spec):
            for module in map(spec.stored_module, linears):
                layer = entry["layers"].get(module) or entry["layers"][starred(module)]
                layer.setdefault("refusals", {}).setdefault(layout, reason)
    return model_type, entry


def loader_version():
    return LOADER.version


def trimmed(layer):
    """Leave out the defaults."""
    return {
        key: value
        for key, value in layer.items()
        if (value is False if key in ("packs", "is_linear", "is_named") else value)
    }


def text_of(version, types):
    """Each layer gets one line, so that a diff shows what a new vLLM has changed."""
    entries = []
    for model_type, entry in sorted(types.items()):
        lines = [f'  "{key}": {json.dumps(value)}' for key, value in entry.items() if value and key != "layers"]
        layers = (f'   "{name}": {json.dumps(trimmed(own))}' for name, own in sorted(entry.get("layers", {}).items()))
        lines.append('  "layers": {\n' + ",\n".join(layers) + "\n  }")
        entries.append(f' "{model_type}": {{\n' + ",\n".join(lines) + "\n }")
    return f'{{"vllm": "{version}", "types": {{\n' + ",\n".join(entries) + "\n}}\n"


def start_loader(python):
    global LOADER, STACK
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    STACK = ExitStack()
    LOADER = STACK.enter_context(started(python, H100))


def main(python, wanted):
    types = json.loads(TABLE.read_bytes())["types"] if wanted else {}
    with multiprocessing.get_context("fork").Pool(initializer=start_loader, initargs=[Path(python).absolute()]) as pool:
        version = pool.apply(loader_version)
        for model_type, entry in pool.imap_unordered(survey, wanted or SAMPLES):
            layers = entry.get("layers", {}).values()
            print(f"{model_type}: {entry.get('refusal') or f'{len(layers)} layers'}", flush=True)
            types[model_type] = entry
    TABLE.write_text(text_of(version, types))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
