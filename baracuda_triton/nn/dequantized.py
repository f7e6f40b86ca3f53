"""The `weight` of a quantised layer. It is computed when it is read, and refuses a write, which would be lost."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..errors import NotSupportedError


def refuse_write(*_: Any) -> NoReturn:
    raise NotSupportedError(
        "a quantised layer's weight cannot be written: change it, or merge adapters into it, before quantising; "
        "`weight.clone()` is an ordinary tensor"
    )


class DequantizedWeight(Tensor):
    """Its views are read-only too."""

    _compute: Callable[[], Tensor]
    __torch_function__: Any = torch._C._disabled_torch_function_impl
    data = property(Tensor.detach, refuse_write)

    @staticmethod
    def __new__(cls: Any, compute: Callable[[], Tensor], like: Tensor, device: torch.device) -> "DequantizedWeight":
        weight: Any = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)
        weight._compute = compute
        return weight

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        declared = operator._schema.arguments
        given = dict(zip((x.name for x in declared), arguments, strict=False)) | (keywords or {})
        written = [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]
        if any(isinstance(x, cls) for x in pytree.tree_leaves(written)):
            refuse_write()
        plain, named = pytree.tree_map_only(cls, lambda x: x._compute(), (arguments, keywords or {}))

        def protected(result: Tensor) -> Tensor:
            if not (isinstance(arguments[0], cls) and result.untyped_storage() is plain[0].untyped_storage()):
                return result
            with torch.inference_mode(arguments[0].is_inference()):  # a view is of the same kind as its base
                return cls(lambda: result, result, result.device)

        return pytree.tree_map_only(Tensor, protected, operator(*plain, **named))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DequantizedWeight({self._compute()})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._compute().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def tolist(self) -> Any:
        return self._compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._compute().numpy(force=force)
        array.setflags(write=False)
        return array
