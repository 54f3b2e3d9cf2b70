"""Converters for operators that move, index or create elements."""

from typing import Any

from delegate.formats.tflite.registry import builtin
from delegate.formats.tflite.source import Source
from delegate.formats.tflite.tensors import ints
from delegate.ir import dims
from delegate.ops import (
    blocks,
    creation,
    indexing,
    joining,
    padding,
    rearranging,
    shapes,
    slicing,
    splitting,
)


def _reshape(source: Source) -> None:
    if (shape := source.input(1)) is None or shape.rank != 1:
        listed = ints(source.options.newShape)
        # Old files write the shape of a scalar as [0].
        source.inputs[1:] = [source.constant([] if listed == [0] else listed)]


def _squeeze(source: Source) -> dict[str, Any]:
    if axes := ints(source.options.squeezeDims):
        return {"axes": tuple(axes)}
    if (x := source.input(0)) and not dims.is_static(x.shape):
        # A rank cannot vary between runs, so the output's decides whether unknown dims go.
        for shape in (x.shape, x.expected_shape):
            ones = tuple(axis for axis, dim in enumerate(shape) if dim == 1)
            if x.rank - len(ones) == source.output().rank:
                return {"axes": ones}
    return {}


def _where(source: Source) -> dict[str, Any]:
    x = source.input(0)
    return {"zero_point": x.quantization.zero_points[0] if x and x.is_quantized else 0}


builtin(blocks.BatchToSpace, "BatchToSpaceNDOptions")
builtin(blocks.DepthToSpace, "DepthToSpaceOptions")
builtin(blocks.SpaceToBatch, "SpaceToBatchNDOptions")
builtin(blocks.SpaceToDepth, "SpaceToDepthOptions")
builtin(creation.Fill, "FillOptions", data_position=1)
builtin(creation.MatrixDiag, "MatrixDiagOptions")
builtin(creation.MatrixSetDiag, "MatrixSetDiagOptions")
builtin(creation.Range, "RangeOptions")
builtin(creation.Unique, "UniqueOptions")
builtin(creation.Where, "WhereOptions", _where)
builtin(indexing.EmbeddingLookup, data_position=1)
builtin(indexing.Gather, "GatherOptions")
builtin(indexing.GatherNd, "GatherNdOptions")
builtin(indexing.OneHot, "OneHotOptions")
builtin(indexing.ScatterNd, "ScatterNdOptions", data_position=1)
builtin(indexing.SparseToDense, "SparseToDenseOptions", data_position=2)
builtin(joining.Concatenation, "ConcatenationOptions")
builtin(joining.Pack, "PackOptions")
builtin(padding.MirrorPad, "MirrorPadOptions")
builtin(padding.Pad, "PadOptions")
builtin(padding.PadV2, "PadV2Options")
builtin(rearranging.BroadcastTo, "BroadcastToOptions")
builtin(rearranging.Reverse, "ReverseV2Options")
builtin(rearranging.ReverseSequence, "ReverseSequenceOptions")
builtin(rearranging.Tile, "TileOptions")
builtin(rearranging.Transpose, "TransposeOptions")
builtin(shapes.BroadcastArgs)
builtin(shapes.ExpandDims, "ExpandDimsOptions")
builtin(shapes.Rank, "RankOptions")
builtin(shapes.Reshape, "ReshapeOptions", _reshape)
builtin(shapes.ShapeOf, "ShapeOptions")
builtin(shapes.Squeeze, "SqueezeOptions", _squeeze)
builtin(slicing.DynamicUpdateSlice, "DynamicUpdateSliceOptions")
builtin(slicing.Slice, "SliceOptions")
builtin(slicing.StridedSlice, "StridedSliceOptions")
builtin(splitting.Split, "SplitOptions", data_position=1)
builtin(splitting.SplitV, "SplitVOptions")
builtin(splitting.Unpack, "UnpackOptions")
