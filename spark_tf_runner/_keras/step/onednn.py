"""Keeping the gradients of convolutions away from oneDNN's unsafe and slow kernels.

For the weight gradient of a strided 1x1 convolution, oneDNN first copies the pixels that the
kernel touches. With fewer channels than a vector register holds (8 with AVX2, 16 with AVX-512) that
copy overruns. On one thread it corrupts the heap; on several it lands in the next thread's buffer,
and the gradient is wrong in silence. No setting avoids it short of turning oneDNN off, so we pick
those pixels ourselves and ask for a convolution without strides.

https://github.com/uxlfoundation/oneDNN/issues/6035

For some shapes oneDNN has only its reference code, which takes up to a hundred times as long:

- a kernel that is larger than the image, as deep in a ResNet on small images, or wider than 14, as
  for audio and a transformer's patches, or depthwise and wider than three. We pad the image first
  and name a padding of zero, since TensorFlow then uses its own kernel;
- any padding in three dimensions. We pad the image first.

Its input gradient for a wide kernel on few channels is up to eight times as slow as TensorFlow's.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from spark_tf_runner._patches import Patches, registry

_WIDEST, _WIDEST_DEPTHWISE, _FEW_CHANNELS = 14, 3, 4
_ZERO_PADDING = {"padding": "EXPLICIT", "explicit_paddings": [0] * 8}


def install(patches: Patches) -> None:
    """This covers one to three dimensions, transposed or not."""
    patches.wrap(registry.CONVOLUTION_GRADIENTS, _weight_gradient)
    patches.wrap(registry.CONVOLUTION_GRADIENT_3D, _weight_gradient_3d)


def _first_axis_of_image(given: Mapping[str, tf.Tensor]) -> int:
    return 2 if tf.compat.as_str(given.get("data_format") or "").startswith("NC") else 1


def _padded(given: Mapping[str, tf.Tensor], window: Sequence[int | tf.Tensor]) -> tf.Tensor:
    """Return the input with the zeros that the padding "SAME" stands for, if it has that."""
    image = given["input"]
    if tf.compat.as_str(given["padding"]) != "SAME":
        return image
    lengths = [tf.shape(image)[at] if n is None else n for at, n in enumerate(image.shape)]
    zeros: list[list[tf.Tensor]] = [[0, 0] for _ in lengths]
    dilations = given.get("dilations") or [1] * len(lengths)
    for axis, size in enumerate(window, _first_axis_of_image(given)):
        added = (size - 1) * dilations[axis] - (lengths[axis] - 1) % given["strides"][axis]
        added = tf.maximum(added, 0) if tf.is_tensor(added) else max(added, 0)
        zeros[axis] = [added // 2, added - added // 2]
    return tf.pad(image, zeros)


def _weight_gradient_3d(
    original: Callable[..., tf.Tensor], *args: object, **kwargs: object
) -> tf.Tensor:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if given["input"].shape.rank is None:
        return original(**given)
    sizes = tf.convert_to_tensor(given["filter_sizes"])
    window = _known_window(sizes, 3) or [sizes[at] for at in range(3)]
    return original(**{**given, "input": _padded(given, window), "padding": "VALID"})


def _suits_tensorflow(given: Mapping[str, tf.Tensor], image: tf.TensorShape, channels: int) -> bool:
    """Its own kernels take neither groups nor dilations. `channels` are those of the kernel."""
    if image.rank != 4 or max(given.get("dilations") or [1]) > 1:
        return False
    return bool(image[1 if _first_axis_of_image(given) == 2 else 3] == channels)


def _is_slow(given: Mapping[str, tf.Tensor], sizes: tf.Tensor, is_depthwise: bool) -> bool:
    """Whether the shapes are known to be among the slow ones, and TensorFlow's kernel can serve."""
    shape, first, kernel = (
        given["input"].shape,
        _first_axis_of_image(given),
        _known_window(sizes, 3),
    )
    if kernel is None or tf.compat.as_str(given["padding"]) == "EXPLICIT":
        return False
    if not _suits_tensorflow(given, shape, kernel[2]):
        return False
    pairs = zip(shape[first : first + 2], kernel, strict=False)
    is_larger = any(length is not None and length < size for length, size in pairs)
    return is_larger or kernel[1] > (_WIDEST_DEPTHWISE if is_depthwise else _WIDEST)


def _weight_gradient(
    original: Callable[..., tf.Tensor], *args: object, **kwargs: object
) -> tf.Tensor:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    sizes = tf.convert_to_tensor(given["filter_sizes"])
    window, is_depthwise = _known_window(sizes, 2), original.__name__.startswith("depthwise")
    if window is not None and _is_slow(given, sizes, is_depthwise):
        return original(**{**given, "input": _padded(given, window), **_ZERO_PADDING})
    if max(given["strides"]) == 1 or any(given.get("explicit_paddings") or ()):
        return original(**given)

    def without_strides() -> tf.Tensor:
        touched = given["input"]
        for axis, step in enumerate(given["strides"]):
            if step > 1:  # A strided slice would take as long as the convolution.
                places = tf.range(0, tf.shape(touched)[axis], step)
                touched = tf.gather(touched, places, axis=axis)
        return original(**{**given, "input": touched, "strides": [1, 1, 1, 1]})

    if window is None:
        return tf.cond(tf.reduce_all(sizes[:2] == 1), without_strides, lambda: original(**given))
    return without_strides() if window == [1, 1] else original(**given)


def input_gradient(
    original: Callable[..., tf.Tensor], *args: object, **kwargs: object
) -> tf.Tensor:
    """This op is also a transposed convolution, so it is changed only in a step, not in exports."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    kernel = tf.TensorShape(given["filter"].shape)
    is_slow = kernel.is_fully_defined() and kernel[1] > _WIDEST and kernel[2] <= _FEW_CHANNELS
    shape = _known_shape(tf.convert_to_tensor(given["input_sizes"]))
    is_unpadded = tf.compat.as_str(given["padding"]) == "VALID"
    if is_slow and is_unpadded and _suits_tensorflow(given, shape, kernel[2]):
        given.update(_ZERO_PADDING)
    return original(**given)


def _known_shape(sizes: tf.Tensor) -> tf.TensorShape:
    """What is known of these lengths before the graph runs."""
    if tf.is_symbolic_tensor(sizes) and sizes.op.type in ("Shape", "ShapeN"):
        return sizes.op.inputs[sizes.value_index].shape
    return tf.TensorShape(tf.get_static_value(sizes))


def _known_window(sizes: tf.Tensor, axes: int) -> list[int] | None:
    """Return the kernel's first lengths, unless they are known only when the graph runs."""
    window = _known_shape(sizes)[:axes]
    return list(window) if window.is_fully_defined() else None
