"""Words the values and figures that messages, terminals and pages show."""

# By the kind of a site, as reports store it. Any other is "the <kind> of <module>".
SITE_PHRASES = {
    "input (attention's result)": "attention's result at the input of {}",
    "input (SiLU·up)": "the product SiLU·up at the input of {}",
    "residual sum": "the residual sum after {}",
    "partial sum": "a rank's partial sum in {}",
    "query after RoPE": "a query after RoPE in {}",
    "key after RoPE": "a key after RoPE in {}",
    "value before the input": "an activation on the way to {}",
    "value before the output": "an activation inside {}",
}


def describe_site(module: str, kind: str) -> str:
    """Name a value for a sentence, as in "the output of model.layers.3.mlp.down_proj"."""
    if kind.startswith("value before the ") and kind not in SITE_PHRASES:
        kind = "value before the input" if "input" in kind else "value before the output"
    return SITE_PHRASES[kind].format(module) if kind in SITE_PHRASES else f"the {kind} of {module}"


def capitalized(phrase: str) -> str:
    """Start a sentence with a phrase, and leave the case of the names in it alone."""
    return phrase[:1].upper() + phrase[1:]


def figure(value: float | None, pattern: str = "") -> str:
    """Format a figure. Without a pattern it has three significant digits, and from 100 on no exponent: 1,510."""
    if value is None:
        return "–"
    return format(value, pattern or (",.0f" if 100 <= abs(value) < 1e12 else ".3g"))


def file_size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{figure(count / 2**20)} MiB"


def rough_duration(seconds: float) -> str:
    """Word an estimate with no more precision than it has, as in "3 hours"."""
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("seconds", 1))
    return f"{max(2, round(seconds / size)):,} {unit}"
