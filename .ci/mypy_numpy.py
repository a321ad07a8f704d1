"""A mypy plugin that skips the overloads of `ndarray.__getitem__` for a fixed rank, if the array's rank is unknown.

NumPy declares over 60 overloads, and mypy tries all of them on such an array, again for each overload of every
enclosing call. A single line could take half a minute. NumPy's overloads for any rank still check the index.
"""

from collections.abc import Callable

from mypy.nodes import Decorator, FuncDef
from mypy.plugin import MethodSigContext, Plugin
from mypy.types import CallableType, Instance, TupleType, Type, TypeVarType, get_proper_type


def _get_shape(array: Type) -> Type | None:
    array = get_proper_type(array.upper_bound if isinstance(array, TypeVarType) else array)
    return get_proper_type(array.args[0]) if isinstance(array, Instance) and array.args else None


def _has_fixed_rank(array: Type) -> bool:
    shape = _get_shape(array)
    return isinstance(shape, TupleType) and all(isinstance(get_proper_type(x), Instance) for x in shape.items)


def _filter_overload(context: MethodSigContext) -> CallableType:
    """Return the overload, without its parameters if it is to be skipped, so that it matches no call."""
    signature = context.default_signature
    function = (
        signature.definition.func if isinstance(signature.definition, Decorator) else signature.definition
    )
    if isinstance(_get_shape(context.type), TupleType) or not isinstance(function, FuncDef):
        return signature
    if isinstance(function.type, CallableType) and _has_fixed_rank(function.type.arg_types[0]):
        return signature.copy_modified(arg_types=[], arg_kinds=[], arg_names=[])
    return signature


class NumpyIndexingPlugin(Plugin):
    def get_method_signature_hook(self, fullname: str) -> Callable[[MethodSigContext], CallableType] | None:
        return _filter_overload if fullname == "numpy.ndarray.__getitem__" else None


def plugin(version: str) -> type[Plugin]:
    return NumpyIndexingPlugin
