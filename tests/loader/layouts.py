"""The formats and schemes that the table is made from and held against, as planned checkpoints."""

from pathlib import Path

from quantgate.checkpoint.scheme import MXFP4, Scheme, preset
from quantgate.model.storage.planned import planned_model
from quantgate.model.structure.spec import ModelSpec
from quantgate.quantize.plan import describe_schemes
from quantgate.quantize.settings import SCHEMES

# Some of vLLM's models build a tokenizer, and Kimi's an image processor.
SIDE_FILES = Path(__file__).with_name("side_files")
COMPRESSED = "compressed-tensors"
MODELOPT_ALGORITHMS = {"FP8": "FP8", "NVFP4": "NVFP4", "NVFP4A16": "W4A16_NVFP4"}


def integers(format, bits=4, group_size=32, sym=True):
    # An AWQ config always says that it has zero points.
    sym = sym and format != "awq"
    return Scheme(format=format, bits=bits, group_size=group_size, sym=sym, zero_offset=int(format == "gptq" and sym))


# Each `quant_method` with each scheme whose tensors have other names or shapes. quantgate writes the first ones.
OUR_LAYOUTS = (
    ("gptq", integers("gptq")),
    ("awq", integers("awq")),
    (COMPRESSED, integers(COMPRESSED)),
    (COMPRESSED, integers(COMPRESSED, sym=False)),
    *((COMPRESSED, preset(name, COMPRESSED)) for name in SCHEMES if not preset(name, COMPRESSED).is_packed_int),
)
LAYOUTS = (
    *OUR_LAYOUTS,
    (COMPRESSED, preset("FP8", COMPRESSED)),
    (COMPRESSED, Scheme(format=COMPRESSED, number=MXFP4, bits=4, group_size=32, sym=True)),
    *(("fp8", preset(name, "fp8")) for name in ("FP8_BLOCK", "FP8")),
    *(("modelopt", preset(name, "modelopt")) for name in MODELOPT_ALGORITHMS),
    ("auto-round", integers("gptq")),
)


def can_hold(scheme, linear):
    """Whether quantgate, or the tool that the format is of, would write this linear in this scheme."""
    is_ragged = scheme.group_size > 0 and linear.inputs % scheme.group_size
    is_packed_int = scheme.is_packed_int and scheme.format != COMPRESSED
    return not (is_ragged or (is_packed_int and (linear.inputs | linear.outputs) * scheme.bits % 32))


def _as_others_write(method, main, schemes, spec):
    """They name what they leave out as the files do, and nothing else."""
    towers = planned_model(SIDE_FILES, spec, {}).inventory.tower_linears()
    left = [spec.stored_module(name) for name, _ in spec.linears() if name not in schemes]
    left = list(dict.fromkeys([*spec.outer_linears, *left, *spec.raw_linears(), *towers]))
    left += sorted({name.partition(".experts.")[0] + ".experts" for name in left if ".experts." in name})
    if method == "fp8":
        blocks = {"weight_block_size": [128, 128]} if main.block_outputs > 1 else {}
        return {"activation_scheme": "dynamic" if blocks else "static", "modules_to_not_convert": left, **blocks}
    if method == "modelopt":
        return {"quant_algo": MODELOPT_ALGORITHMS[main.name], "ignore": left}
    blocks = spec.block_name(0).rpartition(".")[0]
    exceptions = {name: {"bits": 16} for name in left if name.startswith(blocks)}
    fields = {"bits": main.bits, "group_size": main.group_size, "sym": main.sym, "extra_config": exceptions}
    return fields | {"packing_format": "auto_round:auto_gptq", "block_name_to_quantize": blocks}


def planned(spec, method, main, schemes, edit=dict):
    """`edit` changes its quantization config."""
    if method == main.format and method in ("gptq", "awq", COMPRESSED):
        described = describe_schemes(main, schemes, spec)
    else:
        described = {"quant_method": method} | _as_others_write(method, main, schemes, spec)
    quantized = ModelSpec(spec.stored_config | {"quantization_config": edit(described)})
    return planned_model(SIDE_FILES, quantized, schemes)
