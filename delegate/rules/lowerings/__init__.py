"""The ways in which a source node can be put to a device. Each module's rules register here.

*Exact* means equal to the CPU path on a device with `reference` arithmetic: integers bit for bit,
and floats but for their rounding. A device's own rounding or float16 is reported apart, at the top
of the plan. A lowering of an 8-bit op is offered only if it is within one step of the CPU path, but
for `resize`. Each of these is exact unless it says otherwise:

- `dequantize` runs a float input with quantized weights as a DEQUANTIZE of the weights, then the op
  in float. It is inexact, since the CPU may quantize the input.
- `qd8` runs the same as a DYNAMIC_QUANTIZE of the input, then the op on integers. It is inexact,
  since it follows XNNPACK's rule and not LiteRT's.
- `decompose` turns whole ops, composites and layers with packed weights into their parts. Every
  device allows it.
- `gelu` turns a float GELU into ERF or TANH, with MUL and ADD.
- `legalize` writes an operation that TFLite cannot hold, such as TAN or a GRU, as `export` does.
  Every device allows it, since no toolchain would meet that operation in a file. The plan says
  where it is inexact.
- `transposed_conv` emits a CONV_2D for each row of the stride, and interleaves the results.
- `dilation` drops the taps that see only padding, and regroups the pixels for a plain convolution.
- `strides` puts each block of pixels in the channels of one, for a CONV_2D of stride 1. Or it runs
  a convolution or a pool at stride 1, and slices the result.
- `resize` repeats pixels for RESIZE_NEAREST_NEIGHBOR. RESIZE_BILINEAR becomes convolutions along
  each axis, which in integers is inexact: it is about 1 step from the float op, plus at most 0.4%
  of the gap between two pixels where 8-bit weights cannot hold their shares. The CPU path places
  pixels on a grid of 1/1024, so it may be further from both.
- `average_pool` emits a 1x1 convolution along each axis, between TRANSPOSEs. Quantized, it is up to
  1 step off.
- `mean_axes` reshapes so that a MEAN runs over the width of one image.
- `pad_value` turns a quantized PADV2 into PAD, and a MINIMUM or MAXIMUM unless the value is 0.
- `softmax` turns a quantized SOFTMAX into integer primitives and tables. It is inexact only for
  rows so long that their total can saturate.
- `lookup_table` turns an elementwise function of one quantized tensor into a TABLE. For int16 the
  plan gives the error, measured on all inputs.
- `hard_swish` emits h · clamp(x/3, -1, 1) + h, where h = x/2. If that is too coarse in integers, it
  goes between DEQUANTIZE and QUANTIZE. Quantized, it is up to 1 step off, measured on all inputs.
- `pack` emits CONCATENATION and RESHAPE, and `unpack` RESHAPE and SPLIT.
- `split_v` emits a SLICE for each part of constant size, or a STRIDED_SLICE where a bound depends
  on an unknown dim.
- `squared_difference` emits SUB and MUL. Quantized, they go between DEQUANTIZE and QUANTIZE, and
  are up to 1 step off.
- `cos` emits SUB from π/2, then SIN. It is inexact, and the error grows with x.
- `keep_dims` runs a FULLY_CONNECTED that keeps dimensions on rows, then reshapes.
- `requantize` is for a MEAN that changes quantization, and is up to 1 step off. It emits MEAN and
  an ADD of zero, if the new scale is no finer; or a DEPTHWISE_CONV_2D of ones, over an 8-bit
  image's height and width; or MEAN between DEQUANTIZE and QUANTIZE.
- `leaky_relu` emits PRELU. It is inexact for a negative quantized slope, or one that float16 cannot
  hold.
- `zero_bias` gives a bias of zeros to a convolution or a FULLY_CONNECTED that has none.
- `clamp` turns a float RELU_0_TO_1 into MAXIMUM and MINIMUM.
- `truth` turns a CAST from integers to bool into a NOT_EQUAL with 0.
- `gather` turns a GATHER of one index into a slice, or gives the index a rank of 1.
- `copies` turns a GATHER at constant indices, REVERSE_V2, TILE, BROADCAST_TO, DEPTH_TO_SPACE,
  SPACE_TO_DEPTH and a STRIDED_SLICE with steps into plain slices, RESHAPE and CONCATENATION.
- `indices` narrows int64 indices to int32.
- `ranks` gives an elementwise op's operands leading axes of 1.
- `signedness` has the host convert the 8-bit or 16-bit type that the device lacks. It is exact for
  most ops.

A profile's `lowerings` key, or `DeviceInfo.lowerings`, lists those that the chip's own toolchain
would apply. `lowerings = []` gets the device's verdict on each node as it is; a float input with
quantized weights then stays on the CPU. By default all are tried but `copies` and those from
`transposed_conv` to `pad_value`, which must be named and need fixed shapes. `fit` writes those into
its file where they help.

A reshape to a shape with one unknown dim uses -1. With more, it also needs SHAPE, STRIDED_SLICE and
CONCATENATION.

A lowering rewrites only the refused operations, and can rewrite what those above it in the list
emit. So a hybrid FULLY_CONNECTED may reach a device as `dequantize + keep_dims + zero_bias`. Exact
candidates come first, and then those with the fewest lowerings.

A device may accept an operation and call it `costly`. The exact lowerings that it allows are then
tried as after a refusal. If it takes none of them without that complaint, the operation stays.

All nodes are asked about together, so the number of queries does not grow with the number of nodes.
A device that gives the reason code `op` for an op that it lacks is not offered that op again with
other ranks or biases.
"""
