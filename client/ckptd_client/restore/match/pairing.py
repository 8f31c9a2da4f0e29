"""Which saved parameter and which saved settings go with each of a live optimizer's parameters and groups."""

from typing import Any

from ckptd.errors import some
from ckptd.reading.catalog import Held
from ckptd_client.restore.match.findings import Match
from ckptd_client.restore.match.saved_optimizer import SavedOptimizer
from ckptd_client.state.flat import FlatOptimizer
from ckptd_client.state.items import LiveItem
from ckptd_client.state.optimizers import EXECUTION_FLAGS, parameters_of


def pair_parameters(match: Match, item: LiveItem, saved: SavedOptimizer) -> dict[int, str] | None:
    """The saved key of each live parameter, by `id`. None if they cannot be told."""
    parameters = list({id(parameter): parameter for parameter in parameters_of(item.value)}.values())
    free, keys, left = dict.fromkeys(saved.keys), {}, []
    names_of = match.parameter_keys if saved.type else _without_items(match, parameters)
    for parameter in parameters:
        for key in names_of.get(id(parameter), ()):
            if key in free:
                keys[id(parameter)] = key
                del free[key]
                break
        else:
            left.append(parameter)
    # What a module's own loader renames keeps its place among the parameters, as in `load_state_dict`.
    old = dict.fromkeys(key for key in free if key in match.renamed and key in saved.own)
    new = [each for each in left if not match.renamed.isdisjoint(match.parameter_keys.get(id(each), ()))]
    if old and len(old) == len(new):
        keys |= {id(parameter): key for parameter, key in zip(new, old, strict=True)}
        free, left = {key: None for key in free if key not in old}, [each for each in left if id(each) not in keys]
        match.note(f"{len(old)} of the parameters of {item.name} were renamed by a loader, and matched by position")
    # A parameter has only a position if the module that holds it was missing from either state.
    nameless = [k for k in free if k in saved.own and (k.startswith("#") or k.partition("/")[0] not in match.modules)]
    # One that is new in a module has a name that was not saved, unless the optimizer was saved with no names at all.
    items = match.filler.catalog.items if saved.type else {}

    def is_in_module(parameter: Any) -> bool:
        owners = (items.get(name.partition("/")[0]) for name in match.parameter_keys.get(id(parameter), ()))
        return any(owner and owner.kind == "module" for owner in owners)

    unplaced = [parameter for parameter in left if not is_in_module(parameter)]
    if nameless and unplaced:
        if len(nameless) != len(unplaced):
            match.problem(
                f"{item.name} has {len(unplaced)} parameters that can be matched only by position, but "
                f"{len(nameless)} such were saved; put the modules that hold them in the state, or exclude it"
            )
            return None
        keys |= {id(parameter): key for parameter, key in zip(unplaced, nameless, strict=True)}
        free = dict.fromkeys(free.keys() - set(nameless))
        match.note(f"{len(nameless)} of the parameters of {item.name} have no name, and were matched by position")
    if parameters and not keys:
        match.problem(f"nothing in {item.name} matches: its state was saved for {some(saved.keys, 3) or 'nothing'}")
        return None

    def excluded(names: list[str]) -> bool:
        return bool(match.options.exclude) and match.excludes(*(f"{item.name}/state/{name}" for name in names), *names)

    # An engine leaves frozen parameters out of its optimizer, where they would have had no state.
    lenient, missing = bool(saved.counters) or isinstance(item.value, FlatOptimizer), []
    for position, parameter in enumerate(parameters) if left or match.options.exclude else ():
        names = match.parameter_keys.get(id(parameter)) or [keys.get(id(parameter), f"#{position}")]
        if excluded(names):
            keys.pop(id(parameter), None)
        elif id(parameter) not in keys and (parameter.requires_grad or not lenient):
            missing.append(f"{item.name}/state/{names[0]}")
    match.unmatched(missing, "not in the snapshot")
    unused = [key for key in free if (match.collective or key in saved.own) and (key in saved.state or not lenient)]
    match.unclaimed[item.name] = [f"{item.name}/state/{key}" for key in unused if not excluded([key])]
    return keys


def _without_items(match: Match, parameters: list[Any]) -> dict[int, list[str]]:
    """The keys that they have in a ready-made state_dict that goes by name, as those of FSDP and DCP do."""
    paths = {id(each): match.parameter_keys.get(id(each), []) for each in parameters}
    owners = {each[0].partition("/")[0] for each in paths.values() if each}
    if len(owners) > 1 or not owners.issubset(match.modules):
        return {}
    return {
        parameter: [key for key in (f"#{path.partition('/')[2]}" for path in each) if not key[1:].isdigit()]
        for parameter, each in paths.items()
    }


def group_settings(
    match: Match, item: LiveItem, index: int, saved: SavedOptimizer, keys: dict[int, str]
) -> dict[str, Any]:
    """The saved settings for one live group: those that its parameters had."""
    group, path = item.value.param_groups[index], f"{item.name}/param_groups/{index}"
    if match.excludes(path):
        return {}
    numbers = {saved.group_of[keys[id(parameter)]] for parameter in group["params"] if id(parameter) in keys}
    sources = [saved.groups[number] for number in sorted(numbers)]
    sources = sources if group["params"] else saved.groups[index : index + 1]
    if not sources:
        return {}
    kept = ("params", "param_names", *EXECUTION_FLAGS)
    found = [match.filler.build(_without_names(each.settings), group, match.filler.as_object_state) for each in sources]
    settings, *others = [{key: value for key, value in each.items() if key not in kept} for each in found]
    if any(_plain(other) != _plain(settings) for other in others):
        match.unmatched([path], "saved as several groups with different settings, so it keeps its own")
        return {}
    absent = getattr(item.value, "defaults", {}).keys() - settings.keys() - set(kept)
    foreign = {key for key in settings.keys() - group.keys() if key in ("betas", "momentum", "alpha", "rho", "etas")}
    if absent and foreign:
        match.problem(f"{path} was saved by another kind of optimizer: it has {some(foreign)} and no {some(absent)}")
    # A scheduler moves these all the time, and what the user chose is in initial_lr.
    scheduled = ("lr", "momentum", "betas") if "max_momentum" in settings else ("lr",) * ("initial_lr" in settings)
    here, there = _plain(group, kept), _plain(settings)
    changed = [
        f"{k} {here[k]} -> {there[k]}" for k in there if here.get(k, there[k]) != there[k] and k not in scheduled
    ]
    if changed:
        match.note(f"{path} has its saved settings again: {some(changed)}")
    return settings


def _without_names(settings: Held) -> Held:
    """A group's `param_names` would be decoded once for each of the groups that it has been split into."""
    node, ranks = settings.versions[0]
    return settings._replace(versions=[(node | {"param_names": None}, ranks)]) if type(node) is dict else settings


def _plain(settings: dict[str, Any], without: tuple[str, ...] = ()) -> dict[str, str]:
    """Settings for comparison. Saved tensors have not been read yet, so they count as equal."""
    return {
        key: "a tensor" if "tensor(" in (text := repr(value)) else text
        for key, value in settings.items()
        if key not in without
    }
