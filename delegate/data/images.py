"""Turns an image file into a model's input: resized, laid out, scaled and quantized.

BMP, GIF, JPEG, PNG, PPM, TIFF and WebP are read, up to 67,108,864 pixels. An image is turned as its
EXIF tag says, and stretched to the input's size with a bilinear filter; nothing is cropped. A dim
that the model leaves open follows the image.

The input's shape tells the layout: the first of NHWC, NCHW, HWC, CHW, NHW and HW that has 1, 3 or 4
channels, which are grey, RGB or RGBA. Without an alpha channel, what is transparent lies on white.

Pixels go from 0 to 255, in 16-bit images too. A note on stderr says how they were scaled:

- A model that `fit` calibrated on images gets them scaled as they were then.
- Any other float input gets (pixel - 127.5) / 127.5.
- A quantized or int8 one gets them spread over its type's range: uint8 as they are, int8 less 128.
- Other integers get them as they are.
- With `--mean` (0) or `--std` (1), any input gets (pixel - mean) / std, quantized or rounded if its
  type needs that.

`--mean` and `--std` each take one value, or one per channel. torchvision's models want `--mean
123.675,116.28,103.53 --std 58.395,57.12,57.375`.
"""

import math
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from delegate.data.losses import InputLosses
from delegate.errors import ConfigError, InputError
from delegate.graph.graph import PixelScaling
from delegate.ir.tensors import Array, check_shape, format_shape
from delegate.planner.interface import TensorInfo
from delegate.text import counted, printable, quoted

MAX_PIXELS = 2**26
SUFFIXES = {
    *(".bmp", ".gif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
}
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
"""Pillow decodes these itself. For some others it would start a program."""
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MOST_CLIPPED = 0.1
_AROUND_ZERO = PixelScaling((127.5,), (127.5,))


@dataclass(frozen=True)
class _ImageLayout:
    axes: str
    """A letter of NHWC for each of the input's axes."""
    sizes: dict[str, int | str]

    @property
    def channels(self) -> int:
        return int(self.sizes.get("C", 1))

    def size(self, width: int, height: int) -> tuple[int, int]:
        """A dim that the model leaves open follows the image's size, or its proportions."""
        across, down = self.sizes["W"], self.sizes["H"]
        if isinstance(across, int):
            return across, down if isinstance(down, int) else max(1, height * across // width)
        if isinstance(down, int):
            return max(1, width * down // height), down
        return (min(width, height),) * 2 if across == down else (width, height)

    def arrange(self, values: Array) -> Array:
        """From HWC. A batch of a fixed size holds the image that many times."""
        examples = self.sizes.get("N")
        batch = np.repeat(values[None], examples if isinstance(examples, int) else 1, axis=0)
        unused = [axis for axis in "NHWC" if axis not in self.axes]
        ordered = batch.transpose(["NHWC".index(axis) for axis in (*unused, *self.axes)])
        return np.ascontiguousarray(ordered[(0,) * len(unused)])


@dataclass(frozen=True)
class ImageReader:
    """Says on stderr what it assumes, once for each input of the model."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    _said: set[tuple[str, str]] = field(default_factory=set, init=False)
    losses: InputLosses = field(default_factory=InputLosses, init=False)

    @classmethod
    def from_flags(cls, mean: str | None, std: str | None) -> "ImageReader":
        reader = cls(_numbers("--mean", mean), _numbers("--std", std))
        if reader.std and min(reader.std) <= 0:
            raise ConfigError(f"--std {quoted(std)}: each value must be above 0")
        return reader

    @property
    def _given(self) -> PixelScaling | None:
        return PixelScaling(self.mean or (0,), self.std or (1,)) if self.mean or self.std else None

    def check_plausible(self) -> None:
        """Before a verdict rests on the scaling. Recipes often give it for pixels from 0 to 1."""
        if self.mean and self.std and max(*self.mean, *self.std) < 1:
            raise ConfigError("pixels go up to 255, so multiply --mean and --std by that")

    def check_used(self) -> None:
        if self._given and not self._said:
            raise ConfigError("--mean and --std apply to images, and no input is one")

    def scaling_used(self, inputs: Sequence[TensorInfo]) -> PixelScaling | None:
        """How the images read so far were scaled to real values, if that is known."""
        if not self._said:
            return None
        is_float = all(info.dtype.kind == "f" for info in inputs)
        return self._given or inputs[0].pixel_scaling or (_AROUND_ZERO if is_float else None)

    def read(self, path: str, info: TensorInfo) -> Array:
        layout = _layout(path, info)
        values, how = self._scaled(_pixels(path, layout), info)
        examples = layout.sizes.get("N", 1)
        check_shape((examples if isinstance(examples, int) else 1, *values.shape), info.dtype)
        colours = "grey" if layout.channels == 1 else _MODES[layout.channels]
        self._say(info, "note", f"images are read as {colours}, {layout.axes}; {how}")
        return layout.arrange(values)

    def _scaled(self, pixels: Array, info: TensorInfo) -> tuple[Array, str]:
        if given := self._given:
            return self._normalized(pixels, info, *given)
        hint = " (--mean and --std change that)"
        if known := info.pixel_scaling:
            values, how = self._normalized(pixels, info, *known)
            return values, f"{how}, as when the model was fitted{hint}"
        if info.dtype.kind == "f":
            values, how = self._normalized(pixels, info, *_AROUND_ZERO)
            return values, f"{how}, from -1 to 1{hint}"
        if info.quantization is None and info.dtype != np.int8:
            return np.rint(pixels).astype(info.dtype), f"pixels stay from 0 to 255{hint}"
        # Calibration fits the type's range to the inputs', whatever scale the model was trained on.
        limits = np.iinfo(info.dtype)
        spread = pixels.astype(np.float64) * ((limits.max - limits.min) / 255) + limits.min
        return np.rint(spread).astype(info.dtype), f"pixels span the range of {info.dtype}{hint}"

    def _normalized(
        self, pixels: Array, info: TensorInfo, mean: tuple[float, ...], std: tuple[float, ...]
    ) -> tuple[Array, str]:
        for flag, given in (("--mean", mean), ("--std", std)):
            if len(given) not in (1, pixels.shape[-1]):
                raise ConfigError(
                    f"{flag} has {len(given)} values, but the input {quoted(info.name)} has"
                    f" {counted(pixels.shape[-1], 'channel')}"
                )
        if max(*mean, *std) < 1:
            self._say(info, "warning", "pixels go up to 255; multiply --mean and --std by that")
        how = f"values are (pixel - {_listed(mean)}) / {_listed(std)}"
        with np.errstate(over="ignore"):
            values = (pixels - np.array(mean)) / np.array(std)
            if info.dtype.kind == "f":
                return values.astype(info.dtype), how
            real = values
            if quantization := info.quantization:
                values = values / quantization.scale + quantization.zero_point
                how += f", quantized at {quantization}"
        self.losses.add(info, real, np.rint(values))
        limits = np.iinfo(info.dtype)
        clipped = np.rint(values).clip(max(limits.min, -(2**53)), min(limits.max, 2**53))
        if np.mean(np.abs(values - clipped) > 1) > _MOST_CLIPPED:
            self._say(
                info, "warning", f"many pixels do not fit {info.dtype}; check --mean and --std"
            )
        return clipped.astype(info.dtype), how

    def _say(self, info: TensorInfo, kind: str, message: str) -> None:
        if (info.name, message) not in self._said:
            self._said.add((info.name, message))
            print(f"{kind}: input {quoted(info.name)}: {message}", file=sys.stderr)


def _numbers(flag: str, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)):
        raise ConfigError(f"{flag} {quoted(text)}: expected a number, or several as in 124,116,104")
    return numbers


def _listed(numbers: tuple[float, ...]) -> str:
    text = ", ".join(f"{number:g}" for number in numbers)
    return text if len(numbers) == 1 else f"[{text}]"


def _layout(path: str, info: TensorInfo) -> _ImageLayout:
    """The first order of axes that fits. A picture is more than one pixel high and wide."""
    per_channel = info.quantization and info.quantization.axis is not None
    for axes in ("NHWC", "NCHW", "HWC", "CHW", "NHW", "HW"):
        if len(axes) == len(info.shape) and info.dtype.kind in "fiu" and not per_channel:
            sizes = dict(zip(axes, info.shape, strict=True))
            if sizes.get("C", 1) in _MODES and not {0, 1} & {sizes["H"], sizes["W"]}:
                return _ImageLayout(axes, sizes)
    advice = "give a .npy file"
    if any(isinstance(dim, str) for dim in info.shape):
        advice += ", or fix its shape with --shape"
    raise InputError(
        f"{printable(path)}: the input {quoted(info.name)} is"
        f" {info.dtype}{format_shape(info.shape)}, which is no image of 1, 3 or 4 channels;"
        f" {advice}"
    )


def _pixels(path: str, layout: _ImageLayout) -> Array:
    """HWC, from 0 to 255, the right way up. What is transparent lies on white."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    shown, mode = printable(path), _MODES[layout.channels]
    too_large = InputError(f"{shown}: the image is above the limit of {MAX_PIXELS:,} pixels")
    try:
        # Pillow warns of odd metadata, and of sizes that are refused here anyway.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise too_large
            image = ImageOps.exif_transpose(file)
        size = layout.size(*image.size)
        if size[0] * size[1] > MAX_PIXELS:
            raise too_large
        if image.mode == "F":
            raise InputError(f"{shown}: float pixels have no set range; give a .npy file")
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to 8 bits
            wide = Image.fromarray(np.asarray(image, np.float32).clip(0, 65535) / 257)
            grey = np.asarray(wide.resize(size, Image.Resampling.BILINEAR))
            return np.dstack([np.full_like(grey, 255) if c == "A" else grey for c in mode])
        if image.has_transparency_data and mode != "RGBA":
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        resized = image.convert(mode).resize(size, Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(resized, np.float32))
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise InputError(
            f"{shown}: it is not a whole .npy or .npz file, or an image ({', '.join(_FORMATS)})"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise InputError(f"{shown}: cannot read the image: {printable(str(error))}") from None
