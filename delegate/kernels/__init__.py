"""NumPy kernels. Each is prepared once for its constants, then bound to shapes and buffers.

They compute what a model means, also where LiteRT's reference kernels do not:

- Integer BATCH_MATMUL with a scale per column. LiteRT: reads the scales as 0. Here: scales each
  column.
- Ops that move, pool or resize values, with an output that is quantized differently. LiteRT: copies
  the stored values. Here: rescales them, with ties to even.
- Quantized WHERE, and a variable's first value. LiteRT: a stored 0, but for int8 variables. Here:
  the zero point.
- Comparisons with a scale below 1/256. LiteRT: rounds both sides to 1/256. Here: compares the real
  values.
- Integer LSTM with an activation other than tanh. LiteRT: uses tanh. Here: computes each step in
  float, and rounds the state.
- Integer LSTM whose output, state and hidden value are quantized differently. LiteRT: copies or
  clips stored values. Here: heeds each scale and zero point.
- Integer SVDF. LiteRT: ignores the activation, and sums wrap. Here: applies it, and sums are exact.
- uint8 hybrid weights with a zero point other than 0. LiteRT: ignores the zero point. Here: (q -
  zero point) * scale, in float. With 0 they are int8, as old converters meant them.
- A bias whose `quantized_dimension` is past its rank. LiteRT: refuses the file. Here: runs it, as
  TFLite Micro does.
- MAXIMUM, MINIMUM, SELECT, NEG and int16 comparisons whose scales differ. LiteRT: uses the stored
  values. Here: heeds the scales.
- Quantized SCATTER_ND and MATRIX_DIAG. LiteRT: fills with a stored 0, and sums wrap. Here: fills
  with the zero point, and sums saturate.
- Quantized SQRT and RSQRT of a negative value. LiteRT: fails. Here: saturates.
- Quantized REDUCE_PROD that overflows. LiteRT: wraps. Here: saturates. It takes at most 65,536
  factors.
- Float overflow, and NaN in MAXIMUM or MINIMUM. LiteRT: DIV gives the largest float. Here: IEEE
  infinities and NaN.
- QUANTIZE of NaN. LiteRT: depends on the processor. Here: the zero point.
- LOCAL_RESPONSE_NORMALIZATION. LiteRT: the reference kernel's window is one short. Here: symmetric,
  as in its optimized kernel.
- Ties and unused slots in detection and NMS. LiteRT: unspecified. Here: the lowest index wins, and
  unused slots are 0.

Where LiteRT reads the wrong memory, aborts or leaves its output unwritten, we compute what the op
means. That covers a hybrid BATCH_MATMUL with two stack axes, a STRIDED_SLICE whose ellipsis spans
no axis, a quantized quotient below half a step, signed bilinear resizing by hundreds of times, an
LSTM with no activation or with integer peepholes under a projection, and several forms of the
bidirectional ops. We also give the plain meaning, and differ from LiteRT, for int4 tables with rows
of odd width, a WHILE body that swaps its arguments, a variable that grows, and a resource handle
that is passed into IF. The LSTM's BASIC and 8x8→8 kernels are unsupported.
"""
