"""Turns a recipe and `key=value` overrides into typed settings. Hydra goes no further than this file."""

import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from quantgate.checkpoint.files import CONFIG, WEIGHT_SUFFIXES
from quantgate.config.schema import Comparing, Nightly, Recipe, Repair, Validation
from quantgate.core.errors import BadInput, first_line, nearest
from quantgate.core.model_names import short_name
from quantgate.core.text import read_yaml, user_path
from quantgate.publish.settings import PushSettings

SHIPPED = Path(__file__).parents[1] / "recipes"
YAML_SUFFIXES = (".yaml", ".yml")
NAMED_NUMBERS = ("modules.bits", "modules.group_size", "modules.scheme")
PATH_LISTS = ("calibration.data_files", "validate.tasks")
Settings = TypeVar("Settings", Recipe, Validation, Repair, PushSettings, Nightly, Comparing)


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe, or start one for a model. What it leaves open is chosen once the model is known."""
    groups = [override for override in overrides if (SHIPPED / split_override(override)[0]).is_dir()]
    keys = [override for override in overrides if override not in groups]
    if _names_a_model(name):
        recipe = _typed(
            Recipe,
            _compose(lambda: "{}", SHIPPED / "recipe.yaml", [f"+{group.lstrip('+')}" for group in groups]),
            [f"model={name}", "repair.enabled=true", *keys],
        )
        recipe.is_chosen = True
        label = "fit" if recipe.fit else recipe.scheme or f"W{recipe.bits}A16"
        recipe.output = recipe.output or f"outputs/{short_name(recipe.model)}-{label}"
        return recipe
    path, kinds = find_yaml(name, "recipe", SHIPPED), _keys(Recipe)
    recipe = _typed(
        Recipe, _compose(lambda: read_yaml(path, lambda key: _takes_text(kinds.get(key))), path, groups), keys
    )
    recipe.output = recipe.output or f"outputs/{path.stem}"
    return recipe


def _names_a_model(name: str) -> bool:
    path = user_path(name)
    is_recipe = name.lower() in shipped_names(SHIPPED) or path.suffix.lower() in YAML_SUFFIXES
    is_recipe = is_recipe or (path.is_file() and path.suffix.lower() not in WEIGHT_SUFFIXES and path.name != CONFIG)
    return not is_recipe and (path.exists() or "/" in name)


def shipped_names(folder: Path) -> list[str]:
    return sorted(file.stem for file in folder.glob("*.yaml"))


def load_settings(schema: type[Settings], overrides: Sequence[str]) -> Settings:
    """Read the overrides of a command that takes no recipe."""
    return _typed(schema, OmegaConf.create(), overrides)


def find_yaml(name: str, kind: str, shipped: Path) -> Path:
    path, names = user_path(name), shipped_names(shipped)
    if name.lower() in names:
        return shipped / f"{name.lower()}.yaml"
    if path.is_file():
        return path
    if path.suffix.lower() in YAML_SUFFIXES or "/" in name:
        raise BadInput(f"There is no {kind} file {name}.")
    others = " A model is given as a folder, or as org/name." * (kind == "recipe")
    raise BadInput(f"There is no {kind} {name}.{nearest(name, names)} These are shipped: {', '.join(names)}.{others}")


def _takes_text(kind: Any) -> bool:
    return str in (kind, *get_args(kind))


def _compose(read: Callable[[], str], path: Path, groups: list[str]) -> DictConfig:
    try:
        text = read()
        if not isinstance(yaml.safe_load(text), dict):
            raise BadInput(f"{path} is not a recipe: it should hold lines such as `model: org/name`.")
        content = OmegaConf.create(text)
        if "defaults" in content and "_self_" not in content.defaults:
            content.defaults.append("_self_")
        OmegaConf.update(content, "hydra.searchpath", [f"file://{SHIPPED}", f"file://{path.parent.resolve()}"])
        # Hydra reads only plain UTF-8 from *.yaml, so it gets a clean copy.
        with tempfile.TemporaryDirectory() as folder, _own_hydra(folder):
            OmegaConf.save(content, Path(folder) / "quantgate-recipe.yaml")
            return compose("quantgate-recipe", groups)
    except (
        yaml.YAMLError,
        HydraException,
        OmegaConfBaseException,
        ValueError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        reason = " ".join(str(error).split("Config search path")[0].split())
        reason = reason.replace('in "<unicode string>", ', "at ").replace("In 'quantgate-recipe': ", "")
        raise BadInput(f"{path.name} cannot be read as a recipe: {reason:.400}") from error


@contextmanager
def _own_hydra(folder: str) -> Iterator[None]:
    """Hydra is a singleton, and the program that calls us may be using it."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(folder, version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


def split_hydra_overrides(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split overrides into those that set up a launcher, and ours."""
    theirs = [override for override in overrides if re.match(r"\+{0,2}hydra[./]", override)]
    return theirs, [override for override in overrides if override not in theirs]


def launcher_settings(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the keys of Hydra's submitit launcher, with its defaults filled in."""
    try:
        with _own_hydra(str(SHIPPED)):
            launcher = compose(overrides=list(overrides), return_hydra_config=True).hydra.launcher
        if "submitit" not in launcher._target_:
            raise BadInput("hydra.* keys need hydra/launcher=submitit_slurm or hydra/launcher=submitit_local.")
        # The defaults of these two refer to a running Hydra.
        launcher.submitit_folder = ""
        launcher.name = "quantgate" if OmegaConf.is_interpolation(launcher, "name") else launcher.name
        return cast(dict[str, Any], OmegaConf.to_container(launcher, resolve=True))
    except (HydraException, OmegaConfBaseException) as error:
        hint = "" if find_spec("submitit") else " The launchers come with `pip install hydra-submitit-launcher`."
        raise BadInput(f"The launcher cannot be set up: {first_line(error)}.{hint}") from error


def swept_values(key: str, value: str, limit: int) -> list[str]:
    """Return the values that Hydra's grammar sees in `a,b`, `[1],[1,2]` or `range(1,4)`, as they would be typed."""
    if not re.search(r"""[][(){}'"\\]""", value):
        # Hydra would turn the revisions 0123 and 1e5 into numbers.
        return [word.strip() for word in value.split(",")] if "," in value else [value]
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={value}")
        return list(islice(parsed.sweep_string_iterator(), limit)) if parsed.is_sweep_override() else [value]
    except HydraException:
        # Paths with signs that its grammar refuses.
        return value.split(",")


def _keys(schema: type, prefix: str = "") -> dict[str, Any]:
    """Return each dotted key with its type."""
    keys: dict[str, Any] = {}
    for name, kind in get_type_hints(schema).items():
        keys |= _keys(kind, f"{prefix}{name}.") if is_dataclass(kind) else {prefix + name: kind}  # type: ignore[arg-type]
    return keys


def _known(key: str, keys: Mapping[str, Any]) -> str:
    if (folded := key.strip().lower()) in keys:
        return folded
    if members := [known for known in keys if known.startswith(f"{folded}.")]:
        raise BadInput(f"{key} is a section, not a value. Nearest: {members[0]}.")
    if _leaf(folded) == "trust_remote_code":
        raise BadInput(f"There is no key {key}, since quantgate never runs a model's own code. Leave it out.")
    # Only the last parts are compared, since a section may be missing or wrong.
    alike = [known for known in keys if nearest(_leaf(folded), [_leaf(known)])]
    alike.sort(key=lambda known: (_leaf(known) != _leaf(folded), known != _leaf(folded), len(known)))
    hint = f"Nearest: {alike[0]}." if alike else "--help lists the keys."
    raise BadInput(f"There is no key {key:.100}. {hint}")


def _leaf(key: str) -> str:
    return key.rpartition(".")[2][:100]


def split_override(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals or not re.fullmatch(r"\+{0,2}\w[\w.-]*", key):
        raise BadInput(f"{override} is not of the form key=value.")
    return key.lstrip("+"), value


def _parse(key: str, value: str, kind: Any) -> Any:
    if kind in (str, str | None):
        # Taken as typed: Hydra's grammar refuses `~`, spaces and non-ASCII letters in a path.
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        return value[1:-1] if quoted else None if value == "null" else value
    if key in PATH_LISTS and not re.search(r"""['"]""", value):
        return [word.strip() for word in value.removeprefix("[").removesuffix("]").split(",") if word.strip()]
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException as error:
        raise BadInput(f"{key}={value} cannot be parsed. A list is written as [a,b].") from error
    if parsed.is_sweep_override():
        hint = f"Nearest: {key}=[{value}]." if get_origin(kind) is list else "Give one, or add --multirun."
        raise BadInput(f"{key}={value} has several values. {hint}")
    return parsed.value()


def _flat(content: Mapping[Any, Any], keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        key = f"{prefix}{name}"
        is_section = any(known.startswith(f"{key.lower()}.") for known in keys)
        if isinstance(value, Mapping) and key.lower() not in keys and (value or is_section):
            yield from _flat(value, keys, f"{key}.")
        elif not (is_section and value is None):
            yield _known(key, keys), value


def _typed(schema: type[Settings], config: DictConfig, overrides: Sequence[str]) -> Settings:
    keys = _keys(schema)
    merged = OmegaConf.create()
    written = OmegaConf.to_container(config)
    assert isinstance(written, dict)
    values = list(_flat(written, keys))
    for key, value in values:
        # Hydra itself reads the files that a recipe builds on, and what was typed there is lost.
        if keys[key] in (str, str | None) and isinstance(value, int | float):
            raise BadInput(f"{key} is read as {value} from a file under `defaults`. Put it in quotes there.")
    for name, value in map(split_override, overrides):
        key = _known(name, keys)
        parsed = _parse(key, value, keys[key])
        values.append((key, literal(parsed) if isinstance(parsed, str) else parsed))
    for key, value in values:
        if key in NAMED_NUMBERS:
            value = _as_entries(value)
        is_lone_item = (
            get_origin(keys[key]) is list and isinstance(value, str | int) and not str(value).startswith("${")
        )
        OmegaConf.update(merged, key, [value] if is_lone_item else value, merge=False)
    try:
        settings = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), _resolved(merged, keys)))
    except OmegaConfBaseException as error:
        raise BadInput(f"{error.full_key or 'The recipe'}: {first_line(error)}.") from error
    assert isinstance(settings, schema)
    if isinstance(settings, Recipe):
        settings.given = list(dict.fromkeys(key for key, _ in values))
    return settings


def literal(text: str) -> str:
    """Escape what OmegaConf would take for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _as_entries(value: Any) -> Any:
    """To YAML, `down_proj: 8` is a mapping and `down_proj:8` is text. Both mean the same here."""
    if isinstance(value, Mapping):
        return [f"{name}:{number}" for name, number in value.items()]
    if isinstance(value, list):
        return [entry for item in value for entry in (_as_entries(item) if isinstance(item, Mapping) else [item])]
    return value


def _resolved(merged: DictConfig, keys: Mapping[str, Any]) -> DictConfig:
    """Check the kinds of value that OmegaConf would convert too readily, or refuse without naming the key."""
    for key, kind in keys.items():
        value = OmegaConf.select(merged, key, default=None)
        wanted = get_args(kind)[0] if get_args(kind) else kind
        for item in value if get_origin(kind) is list and OmegaConf.is_list(value) else [value]:
            if OmegaConf.is_config(item) or (wanted is bool and type(item) is int and item not in (0, 1)):
                raise BadInput(f"{key}={value} is not valid: it takes {wanted.__name__} values.")
            if wanted is int and isinstance(item, float) and item == item and abs(item) < 1e18:
                raise BadInput(f"{key}={item} is not valid: it takes whole numbers. Nearest: {round(item)}.")
    return merged
