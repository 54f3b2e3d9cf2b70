"""Rows for operators that move, index or create elements."""

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.tflite.schema import schema
from delegate.formats.tflite.source import Row, Source, plain
from delegate.formats.tflite.tensors import ints
from delegate.ir import dims
from delegate.ops import (
    Op,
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


def _data_first(position: int, row: Row) -> Row:
    """For an operator whose data is not its first input, as it is in the vocabulary."""

    def convert(s: Source) -> Op:
        if position >= len(s.inputs):
            raise ModelError(f"it lacks input {position}")
        s.inputs.insert(0, s.inputs.pop(position))
        return row.convert(s)

    return Row(row.options, convert)


def _concatenation(s: Source) -> Op:
    if s.activation != "NONE":
        raise UnsupportedError("CONCATENATION takes no fused activation")
    return joining.Concatenation(axis=s.options.axis)


def _reshape(s: Source) -> Op:
    if (shape := s.input(1)) is None or shape.rank != 1:
        listed = ints(s.options.newShape)
        s.inputs[1:] = [s.constant([] if listed == [0] else listed)]  # old files spell a scalar [0]
    return shapes.Reshape()


def _strided_slice(s: Source) -> Op:
    return slicing.StridedSlice(
        begin_mask=s.options.beginMask,
        end_mask=s.options.endMask,
        ellipsis_mask=s.options.ellipsisMask,
        new_axis_mask=s.options.newAxisMask,
        shrink_axis_mask=s.options.shrinkAxisMask,
        offset=s.options.offset,
    )


def _mirror_pad(s: Source) -> Op:
    if s.options.mode == schema.MirrorPadMode.REFLECT:
        return padding.MirrorPad(mode="REFLECT")
    if s.options.mode == schema.MirrorPadMode.SYMMETRIC:
        return padding.MirrorPad(mode="SYMMETRIC")
    raise ModelError(f"{s.options.mode} is not a mode of mirroring")


def _squeeze(s: Source) -> Op:
    if axes := ints(s.options.squeezeDims):
        return shapes.Squeeze(axes=tuple(axes))
    if (x := s.input(0)) and not dims.is_static(x.shape):
        # A rank cannot vary between runs, so the output's decides whether unknown dims go.
        for shape in (x.shape, x.expected_shape):
            ones = tuple(axis for axis, dim in enumerate(shape) if dim == 1)
            if x.rank - len(ones) == s.output().rank:
                return shapes.Squeeze(axes=ones)
    return shapes.Squeeze()


def _reverse_sequence(s: Source) -> Op:
    return rearranging.ReverseSequence(
        sequence_axis=s.options.seqDim, batch_axis=s.options.batchDim
    )


def _where(s: Source) -> Op:
    x = s.input(0)
    return creation.Where(zero_point=x.quantization.zero_points[0] if x and x.is_quantized else 0)


ROWS = {
    "BATCH_TO_SPACE_ND": plain(blocks.BatchToSpace, "BatchToSpaceNDOptions"),
    "BROADCAST_ARGS": plain(shapes.BroadcastArgs),
    "BROADCAST_TO": plain(rearranging.BroadcastTo, "BroadcastToOptions"),
    "CONCATENATION": Row("ConcatenationOptions", _concatenation),
    "DEPTH_TO_SPACE": Row(
        "DepthToSpaceOptions", lambda s: blocks.DepthToSpace(block_size=s.options.blockSize)
    ),
    "DYNAMIC_UPDATE_SLICE": plain(slicing.DynamicUpdateSlice, "DynamicUpdateSliceOptions"),
    "EMBEDDING_LOOKUP": _data_first(1, plain(indexing.EmbeddingLookup)),
    "EXPAND_DIMS": plain(shapes.ExpandDims, "ExpandDimsOptions"),
    "FILL": _data_first(1, plain(creation.Fill, "FillOptions")),
    "GATHER": Row(
        "GatherOptions",
        lambda s: indexing.Gather(axis=s.options.axis, batch_dims=s.options.batchDims),
    ),
    "GATHER_ND": plain(indexing.GatherNd, "GatherNdOptions"),
    "MATRIX_DIAG": plain(creation.MatrixDiag, "MatrixDiagOptions"),
    "MATRIX_SET_DIAG": plain(creation.MatrixSetDiag, "MatrixSetDiagOptions"),
    "MIRROR_PAD": Row("MirrorPadOptions", _mirror_pad),
    "ONE_HOT": Row("OneHotOptions", lambda s: indexing.OneHot(axis=s.options.axis)),
    "PACK": Row("PackOptions", lambda s: joining.Pack(axis=s.options.axis)),
    "PAD": plain(padding.Pad, "PadOptions"),
    "PADV2": plain(padding.PadV2, "PadV2Options"),
    "RANGE": plain(creation.Range, "RangeOptions"),
    "RANK": plain(shapes.Rank, "RankOptions"),
    "RESHAPE": Row("ReshapeOptions", _reshape),
    "REVERSE_SEQUENCE": Row("ReverseSequenceOptions", _reverse_sequence),
    "REVERSE_V2": plain(rearranging.Reverse, "ReverseV2Options"),
    "SCATTER_ND": _data_first(1, plain(indexing.ScatterNd, "ScatterNdOptions")),
    "SHAPE": plain(shapes.ShapeOf, "ShapeOptions"),
    "SLICE": plain(slicing.Slice, "SliceOptions"),
    "SPACE_TO_BATCH_ND": plain(blocks.SpaceToBatch, "SpaceToBatchNDOptions"),
    "SPACE_TO_DEPTH": Row(
        "SpaceToDepthOptions", lambda s: blocks.SpaceToDepth(block_size=s.options.blockSize)
    ),
    # `validate_indices` asks for sorted indices. Like LiteRT, we take them in any order.
    "SPARSE_TO_DENSE": _data_first(2, plain(indexing.SparseToDense, "SparseToDenseOptions")),
    "SPLIT": _data_first(
        1, Row("SplitOptions", lambda s: splitting.Split(count=s.options.numSplits))
    ),
    "SPLIT_V": Row("SplitVOptions", lambda s: splitting.SplitV(count=s.options.numSplits)),
    "SQUEEZE": Row("SqueezeOptions", _squeeze),
    "STRIDED_SLICE": Row("StridedSliceOptions", _strided_slice),
    "TILE": plain(rearranging.Tile, "TileOptions"),
    "TRANSPOSE": plain(rearranging.Transpose, "TransposeOptions"),
    "UNIQUE": plain(creation.Unique, "UniqueOptions"),
    "UNPACK": Row(
        "UnpackOptions", lambda s: splitting.Unpack(count=s.options.num, axis=s.options.axis)
    ),
    "WHERE": Row("WhereOptions", _where),
}
