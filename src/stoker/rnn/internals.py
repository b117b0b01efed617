"""The private names of torch that this package uses. A release of torch may drop any of them.

None is needed to import the package. Without one that the CPU path uses, the layers run torch's
own packed path. Each of the others has a public substitute.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(path: str) -> Any:
    """The attribute of `torch` with this dotted name, or None."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


_FOR_CPU_PATH = [
    # Each takes a gradient and the activation's output, and writes to `grad_input=`.
    sigmoid_backward := _find("ops.aten.sigmoid_backward.grad_input"),
    tanh_backward := _find("ops.aten.tanh_backward.grad_input"),
    count_dispatch_modes := _find("_C._len_torch_dispatch_stack"),
    # A context in which autograd ignores views and in-place operations, which saves a fifth.
    untracked := _find("_C._AutoDispatchBelowADInplaceOrView"),
    is_graph_retained := _find("_C._autograd._get_current_graph_task_keep_graph"),
    _is_vmapped := _find("_C._functorch.is_batchedtensor"),
    _is_legacy_vmapped := _find("_C._functorch.is_legacy_batchedtensor"),
    _are_transforms_active := _find("_C._are_functorch_transforms_active"),
    _find("autograd.forward_ad._current_level"),
]
_HAS_CPU_PATH = None not in _FOR_CPU_PATH

# The same as the public one, but it imports the compiler at the first call instead of now.
disable_compile: Callable[[Function], Function]
disable_compile = _find("_disable_dynamo") or torch.compiler.disable
is_in_func_transform = _are_transforms_active or (lambda: False)
assume = _find("_check") or (lambda condition: None)  # Tells torch.export a fact about a size.

_capabilities: Any = (_find("cpu.get_capabilities") or dict)()
HAS_FAST_BFLOAT16 = bool(
    (_capabilities.get("avx512_bf16") or _capabilities.get("amx_bf16"))
    and (_find("ops.mkldnn._is_mkldnn_bf16_supported") or (lambda: False))()
)
"""Whether the CPU multiplies in bfloat16 itself, and oneDNN is allowed to use that."""


def can_run_cpu_path() -> bool:
    """False if torch lacks one of its names, and in forward-mode AD, which it does not support."""
    return _HAS_CPU_PATH and forward_ad._current_level < 0


def is_batched(grad: Tensor) -> bool:
    """Whether the gradient is batched by `vmap`, as in a vectorized Jacobian."""
    return bool(_is_legacy_vmapped(grad) or _is_vmapped(grad))


def flat_weights(module: nn.RNNBase) -> list[Any]:
    """All the weights in one list. If one was replaced, cuDNN's buffer of them is rebuilt."""
    if not hasattr(module, "_update_flat_weights") or not hasattr(module, "_flat_weights"):
        return [weight for weights in module.all_weights for weight in weights]
    module._update_flat_weights()
    return module._flat_weights
