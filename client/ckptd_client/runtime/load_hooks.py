"""What a module's `load_state_dict` does beyond copying, which only torch's private parts tell."""

from collections.abc import Callable

from torch import nn

from ckptd_client.runtime.trials import sample_module, tried


def _sees_load_hooks(loads_by_copying: Callable[[nn.Module], bool]) -> bool:
    plain, before, after = sample_module(), sample_module(), sample_module()
    before.register_load_state_dict_pre_hook(print)
    after.register_load_state_dict_post_hook(print)
    return list(map(loads_by_copying, (plain, before, after))) == [True, False, False]


_COPYING_LOADERS = [
    getattr(kind, "_load_from_state_dict", 0) for kind in (nn.Module, nn.BatchNorm1d, nn.InstanceNorm1d)
]


def _has_copying_loader(module: nn.Module) -> bool:
    return type(module)._load_from_state_dict in _COPYING_LOADERS and "_load_from_state_dict" not in vars(module)


@tried(_sees_load_hooks, lambda module: False)
def loads_by_copying(module: nn.Module) -> bool:
    """Whether `load_state_dict` does no more for this module than copy into its tensors."""
    return _has_copying_loader(module) and not (module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


_WRAPPER_HOOKS = ("torch.distributed.", "torch._dynamo.", "torch.nn.modules.lazy")


@tried(lambda has_own: _sees_load_hooks(lambda module: not has_own(module)), lambda module: True)
def has_own_loader(module: nn.Module) -> bool:
    """Whether `load_state_dict` may take other names or shapes than this module has. torch's wrappers never do."""
    hooks = (*module._load_state_dict_pre_hooks.values(), *module._load_state_dict_post_hooks.values())
    return not _has_copying_loader(module) or not all(
        str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith(_WRAPPER_HOOKS) for hook in hooks
    )
