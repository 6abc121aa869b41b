"""A restricted unpickler for NumPy data, which never calls a function that the file names.

NumPy's classes are not instantiated either, because a crafted object array can point at arbitrary
memory.
"""

import pickle
import re
from typing import IO, Any

import numpy as np

NUMPY_CONSTRUCTOR_NAMES = ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")


class _NumpyPlaceholder:
    """An inert record of the constructor arguments and state of an array, scalar or dtype."""

    arguments: tuple[Any, ...] = ()
    state: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in NUMPY_CONSTRUCTOR_NAMES:
            return _NumpyPlaceholder
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if (module, name) == ("_codecs", "encode"):  # Python 3 pickles bytes so in protocol 2.
            return lambda text, _encoding: text
        raise pickle.UnpicklingError(f"the pickle references {module}.{name}, which could run code")


def load_pickle(file: IO[bytes]) -> Any:
    """Unpickle built-in containers and NumPy data. Malformed input may raise any exception.

    Only the top-level value is decoded. Pass each nested value to `decode_array` before use.
    """
    return decode_array(_RestrictedUnpickler(file, encoding="latin1").load())


def decode_array(value: Any, allow_objects: bool = True) -> Any:
    """Decode a NumPy value from `load_pickle`. Any other `value` is returned unchanged.

    Args:
        allow_objects: Whether to accept an object array. It is returned as a list, or as its only
            item if it is zero-dimensional.
    """
    if not isinstance(value, _NumpyPlaceholder):
        return value
    if value.state:  # numpy._reconstruct
        _, shape, dtype, is_fortran, data = value.state
        order = "F" if is_fortran else "C"
    elif len(value.arguments) == 2:  # numpy.scalar
        dtype, data = value.arguments
        shape = ()
        order = "C"
    else:  # numpy._frombuffer
        data, dtype, shape, order = value.arguments[:4]

    type_code = dtype.arguments[0]
    if allow_objects and type_code.startswith("O"):
        return data if shape else data[0]
    if not re.fullmatch(r"[fiub]\d", type_code):
        raise ValueError(f"expected an array of real numbers, got the dtype {type_code}")
    buffer = data.encode("latin1") if isinstance(data, str) else data
    byte_order = dtype.state[1]
    array = np.frombuffer(buffer, np.dtype(type_code).newbyteorder(byte_order))
    return array.reshape(shape, order="F" if order == "F" else "C")
