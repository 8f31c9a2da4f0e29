"""A saved optimizer, merged over the ranks that hold its parts. It may have been a ready-made state_dict."""

from typing import Any, NamedTuple

from ckptd.errors import DisagreementError
from ckptd.format.values import Node, tag_of, tensor_nodes
from ckptd.reading.catalog import Catalog, Held, names_in
from ckptd_client.restore.filler import Filler


class SavedGroup(NamedTuple):
    settings: Held
    keys: list[str]


class SavedOptimizer:
    """Parameters go by key: `item/name`, or `#N` for those that have only a position."""

    def __init__(self, catalog: Catalog, name: str) -> None:
        held, item = catalog.item(name), catalog.items[name]
        if tag_of(whole := held.versions[0][0]) == "state_dict":  # a wrapper's, which was that of its optimizer
            held, item = catalog.item(whole[2]), catalog.items[whole[2]]
        self.type = item.type if item.kind == "optimizer" else ""
        if item.kind != "optimizer":
            trees = [(_from_state_dict(node), ranks) for node, ranks in held.versions]
            held = held._replace(versions=trees)
        sections = held.entries()
        self.opaque = sections.get("opaque")
        """A whole state_dict that has a layout of its own."""
        self.state = {} if self.opaque else sections["state"].entries()
        self.gradients, self.unreduced, self.like = (
            sections[name].entries() if name in sections else {} for name in ("gradients", "unreduced", "like")
        )
        self.synced = all(node.get("synced") for node, _ in held.versions)
        """Whether the ranks' gradients were equal."""
        self.apart = "idle" in sections
        """Whether each rank saved its own state, although the parameters were replicated."""
        self.idle: set[str] | None = None
        """If the ranks held different state: the keys that this reader gets without knowing them to be its own."""
        self.params = sections["params"].entries()
        """The values of the parameters that were saved with the optimizer."""
        self.counters = sections.get("counters")
        """Those of its engine, if it was saved from one that steps flat buffers."""
        self.loose, self.extra = sections["loose"], sections["extra"]
        self.groups = _merge_groups(catalog, sections["param_groups"])
        self.group_of = {key: index for index, group in enumerate(self.groups) for key in group.keys}
        self.keys = list(self.group_of)
        nameless = bool(self.keys) and self.params.keys() >= set(self.keys)
        self.undivided = not held.versions[0][0].get("divided", not nameless)
        """Whether its parameters may be each rank's flat buffers. Earlier releases did not say."""
        self.layout = held.versions[0][0].get("layout")
        self.own = set(self.keys)
        """The keys in the optimizer that this rank saved, or all of them if it saved none."""
        if len(held.versions) > 1 and held.has(catalog.rank):
            mine = catalog.pick(held)[0]
            self.own = {key for group in mine["param_groups"][1:] for key in group["params"][1:]}
            if not mine.get("partitioned"):  # state that was absent here stays so, whatever other ranks had
                self.state = {k: each for k, each in self.state.items() if k in mine["state"] or k not in self.own}
        if self.apart:
            self._choose_holders(catalog, held)

    def _choose_holders(self, catalog: Catalog, held: Held) -> None:
        idle = {rank: set(node.get("idle", ())[1:]) for node, ranks in held.versions for rank in ranks}
        if len(held.versions) > 1 or any(idle.values()):
            self.idle = set(self.state) if catalog.rank not in idle else idle[catalog.rank]
        for key, entry in self.state.items() if self.idle is not None else ():
            if not entry.has(catalog.rank):
                versions = [(node, frozenset(r for r in ranks if key not in idle[r])) for node, ranks in entry.versions]
                versions = [version for version in versions if version[1]] or entry.versions
                # A rank that does not own a parameter may still keep an empty entry, or a count of the steps.
                most = max(len(names_in(node) or ()) for node, _ in versions)
                self.state[key] = entry._replace(versions=[v for v in versions if len(names_in(v[0]) or ()) == most])

    def state_dict(self, filler: Filler) -> Any:
        """As `Optimizer.state_dict` would give it."""
        if self.opaque:
            return filler.build(self.opaque)
        index = {key: position for position, key in enumerate(key for key in self.keys if key in self.own)}
        state = {position: filler.build(self.state[key]) for key, position in index.items() if key in self.state}
        groups = [
            filler.build(group.settings) | {"params": [index[key] for key in group.keys if key in index]}
            for group in self.groups
            if not group.keys or not self.own.isdisjoint(group.keys)
        ]
        return {"state": state | filler.build(self.loose), "param_groups": groups, **filler.build(self.extra)}


def _merge_groups(catalog: Catalog, held: Held) -> list[SavedGroup]:
    """Pipeline stages each have their own parameters. A parameter on several ranks needs equal settings on them."""
    own_first = sorted(held.versions, key=lambda version: catalog.rank not in version[1])
    lenient = held.replicated or catalog.rank in own_first[0][1]
    groups: list[SavedGroup] = []
    owner: dict[str, SavedGroup] = {}
    for node, holders in own_first:
        for index, saved in enumerate(node[1:]):
            settings, keys = saved["settings"], list(dict.fromkeys(saved["params"][1:]))
            for other in (owner[key].settings.versions[0] for key in keys if key in owner and not lenient):
                if other[0] != settings:
                    raise DisagreementError(catalog.disagreement(held.path, [min(other[1]), min(holders)]))
            keys = [key for key in keys if key not in owner]
            same = index < len(groups) and groups[index].settings.versions[0][0] == settings
            if same and not any(tensor_nodes(settings, "")):
                groups[index].keys.extend(keys)
                owner |= dict.fromkeys(keys, groups[index])
            elif keys or holders is own_first[0][1]:
                groups.append(SavedGroup(Held(f"{held.path}/{index}", [(settings, holders)], held.replicated), keys))
                owner |= dict.fromkeys(keys, groups[-1])
    return groups


def _is_group(node: Node) -> bool:
    members = (names_in(node) or {}).get("params")
    return tag_of(members) in ("list", "tuple") and all(type(each) in (int, str) for each in members[1:])  # type: ignore[index]


def _from_state_dict(node: Node) -> Node:
    entries = dict(names_in(node) or {})
    state, groups = entries.pop("state", None), entries.pop("param_groups", None)
    while tag_of(state) in ("OrderedDict", "defaultdict"):
        state = state[1]
    pairs = list(zip(state[1::2], state[2::2], strict=True)) if tag_of(state) == "pairs" else None
    if not (pairs or type(state) is dict) or tag_of(groups) != "list" or not all(map(_is_group, groups[1:])):
        return {"opaque": node, "param_groups": ["list"], "params": {}, "loose": {}, "extra": {}}
    saved, known = [], set()
    for group in groups[1:]:
        settings = dict(names_in(group) or {})
        keys = [f"#{index}" for index in settings.pop("params")[1:]]
        saved.append({"settings": settings, "params": ["list", *keys]})
        known.update(keys)
    pairs = pairs or list(state.items())
    return {
        "state": {f"#{key}": value for key, value in pairs if f"#{key}" in known},
        "param_groups": ["list", *saved],
        "params": {},
        "loose": ["pairs", *(each for pair in pairs if f"#{pair[0]}" not in known for each in pair)],
        "extra": entries,
    }
