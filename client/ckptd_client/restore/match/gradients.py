"""Giving back the gradients that awaited a step when an optimizer was saved."""

import functools
from typing import Any

import torch

from ckptd.format.meshes import lowest
from ckptd.format.values import tensor_nodes
from ckptd.reading.catalog import Held, Source
from ckptd_client.restore.match.findings import Match
from ckptd_client.restore.match.saved_optimizer import SavedOptimizer
from ckptd_client.runtime import _torch
from ckptd_client.state import gradients
from ckptd_client.state.items import LiveItem


def match_gradients(match: Match, item: LiveItem, saved: SavedOptimizer, parameters: dict[str, torch.Tensor]) -> None:
    """`parameters` are the live ones that have a counterpart, by its key."""
    if (saved.gradients or saved.unreduced) and match.excludes(f"{item.name}/gradients"):
        return
    rank, sharded = match.filler.catalog.rank, match.sharded
    reduced, unreduced = (
        {key: held for key, held in each.items() if key in parameters and _concerns(held, rank, key in saved.own)}
        for each in (saved.gradients, saved.unreduced)
    )
    fits = all(_fits(match, held, parameters[key], saved.synced) for key, held in reduced.items())
    if not fits or not all(held.has(rank) and id(parameters[key]) in sharded for key, held in unreduced.items()):
        reduced, unreduced = {}, {}
        match.note(
            f"the resume is not exact: {item.name} was saved between the micro-batches of a step, with gradients that "
            "were each rank's own and cannot be resharded, so the next step lacks those micro-batches"
        )
    built = {key: _build(match, held, parameters[key], like=True) for key, held in reduced.items()}
    apart = {key: _build(match, held, parameters[key], like=False) for key, held in unreduced.items()}

    def install() -> None:
        live = [match.replaced.get(id(each), each) for each in parameters.values()]
        # Used gradients are the loop's to clear, unless this is the middle of a step, where it will not.
        for parameter in live if saved.gradients or saved.unreduced else gradients.unused(live) or ():
            parameter.grad = None
        for key, parameter in zip(parameters, live, strict=True) if built or sharded else ():
            if key in built:
                # A new object: if the collector finds a DTensor in this match's garbage, torch 2.7 lets it be emptied.
                parameter.grad = built[key].detach()
            if id(parameter) in sharded:
                sharded[id(parameter)].set_unreduced_gradient(apart.get(key))
        gradients.note_restored(item.value)

    match.changes.append((item.name, install))


def _concerns(held: Held, rank: int | None, had_parameter: bool) -> bool:
    """A rank that had the parameter and no gradient for it has none again."""
    return rank is None or held.has(rank) or not had_parameter


def _fits(match: Match, held: Held, parameter: torch.Tensor, synced: bool) -> bool:
    catalog = match.filler.catalog
    holders = held.ranks
    if synced or len(holders) == 1 or (held.has(catalog.rank) and not _torch.is_dtensor(parameter)):
        return True
    node, ranks = held.versions[0]
    return all(
        holders <= catalog.group(catalog.source_in(each[1], lowest(ranks))) for _, each in tensor_nodes(node, "")
    )


def _build(match: Match, held: Held, parameter: torch.Tensor, *, like: bool) -> Any:
    rank = match.filler.catalog.rank
    node, ranks = next((version for version in held.versions if rank in version[1]), held.versions[0])
    own = Held(held.path, [(node, frozenset([rank if rank in ranks and rank is not None else lowest(ranks)]))])
    return match.filler.build(own, None, functools.partial(_place, match, parameter, like))


def _place(match: Match, parameter: torch.Tensor, like: bool, source: Source, _: Any) -> torch.Tensor:
    dtype = parameter.dtype if id(parameter) in match.cast_from else None
    if not like or id(parameter) in match.resized or torch.nn.parameter.is_lazy(parameter):
        return match.filler.new(source, parameter.device, dtype=dtype)
    if parameter.shape != source.tensor.shape:
        match.problem(
            f"a gradient of shape {source.tensor.shape} was saved for a parameter of {tuple(parameter.shape)}"
        )
        return parameter
    return match.filler.new(source, parameter.device, parameter, dtype)
