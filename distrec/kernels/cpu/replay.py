"""Recording a computation once, to repeat it on the same memory with no Python, autograd or allocation.

In a small step those take as long as the arithmetic. The recording is a list of calls, so the function must
read everything that changes from tensors whose memory stays the same.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from distrec.kernels.cpu.elements import as_rows

_READING_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# Others, such as the losses, may resize the tensor that they are given.
_WRITTEN_IN_PLACE = {"mm", "addmm", "bmm", "mv", "cat", "stack", "sum", "index_select"}
_calls: ContextVar[list[Callable[[], Any]] | None] = ContextVar("calls", default=None)


class Replay[T]:
    """Calls `function`, or repeats what it did. From the second call on, the result is the same tensors."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._is_warm = False
        self._result: T
        self._calls: Sequence[Callable[[], Any]] | None = None

    def __call__(self) -> T:
        if not self._is_warm:  # The first call compiles kernels, and lets libraries allocate.
            self._is_warm = True
            return self._function()
        if self._calls is None:
            self._calls = self._run_and_list_calls()
            return self._result
        for call in self._calls:
            call()
        return self._result

    def _run_and_list_calls(self) -> list[Callable[[], Any]]:
        calls: list[Callable[[], Any]] = []
        token = _calls.set(calls)
        try:
            with _Recorder(calls):
                self._result = self._function()
        finally:
            _calls.reset(token)
        return calls


def launch(kernel: Callable[..., Any], *arguments: Any) -> None:
    """Call a function of arrays on CPU tensors, so that a `Replay` repeats it. It sees them `as_rows`."""
    record(partial(kernel, *[as_rows(each) if isinstance(each, Tensor) else each for each in arguments]))


def record(call: Callable[[], Any]) -> None:
    """Do work that torch does not see, now and in every replay."""
    if (calls := _calls.get()) is None:
        call()
        return
    calls.append(call)
    with _disable_current_modes():
        call()


class _Recorder(TorchDispatchMode):
    def __init__(self, calls: list[Callable[[], Any]]) -> None:
        super().__init__()
        self._calls = calls

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _READING_BACK.intersection(op.tags) and not _indexes_by_number(op, args):
            raise RuntimeError(f"{op} reads values back, so a replay would repeat the first ones.")
        # Aliases keep their shapes, whatever happens to the tensors later, and are nothing to autograd.
        given, options = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        result = op(*args, **kwargs or {})
        outputs = [each.detach() for each in tree_leaves(result) if isinstance(each, Tensor)]
        if op._schema.is_mutable:
            if torch.Tag.inplace_view not in op.tags:
                self._calls.append(partial(op._op, *given, **options))
        elif "empty" not in op._opname and not _are_views(outputs, given):
            self._calls.append(_into(outputs, op, given, options))
        return result


def _indexes_by_number(op: OpOverload, args: Any) -> bool:
    """Only with a mask does the shape depend on the values."""
    if op is torch.ops.aten.index.Tensor:
        return all(index is None or index.dtype != torch.bool for index in args[1])
    return False


def _are_views(outputs: list[Tensor], args: Any) -> bool:
    memory = {each.untyped_storage().data_ptr() for each in tree_leaves(args) if isinstance(each, Tensor)}
    return all(not each.numel() or each.untyped_storage().data_ptr() in memory for each in outputs)


def _into(outputs: list[Tensor], op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
    if op is torch.ops.aten._to_copy.default or op is torch.ops.aten.clone.default:
        return partial(outputs[0].copy_, args[0])
    if (torch.Tag.pointwise in op.tags or op._opname in _WRITTEN_IN_PLACE) and (variant := _with_out(op)):
        return partial(variant._op, *args, **kwargs, **{variant._schema.arguments[-1].name: outputs[0]})

    def compute_and_copy() -> None:
        results = (each for each in tree_leaves(op(*args, **kwargs)) if isinstance(each, Tensor))
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)

    return compute_and_copy


@cache
def _with_out(op: OpOverload) -> OpOverload | None:
    """The same operation, with one more argument for where its result goes."""

    def inputs(arguments: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in arguments]

    for variant in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        *others, last = variant._schema.arguments
        if last.is_out and inputs(others) == inputs(op._schema.arguments) and len(op._schema.returns) == 1:
            return variant
    return None
