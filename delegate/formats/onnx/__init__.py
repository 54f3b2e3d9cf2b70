"""Reads and writes ONNX files. Only this package imports `onnx`.

## Particular ops

- AveragePool with both `ceil_mode` and `count_include_pad`: as in ONNX Runtime, the overhang past
  the padding is not counted, unless the window is dilated.
- ConvTranspose: opset 11's rule for `SAME_UPPER` and `SAME_LOWER` holds at every opset.
- Upsample, and Resize at opset 10: they round as ONNX Runtime does, since the standard does not
  say.
- Resize: RESIZE_BILINEAR or RESIZE_NEAREST_NEIGHBOR only where that reads the same pixels, and
  otherwise RESAMPLE.
- LSTM, RNN: the UNIDIRECTIONAL_SEQUENCE ops. With `clip`, `input_forget`, unusual activations,
  sequence lengths or float64, GENERAL_LSTM and GENERAL_RNN.

## Shapes

Only the inputs' types are taken from the file; all others are inferred. An input without a shape is
a scalar unless `input_shapes` gives it one. An initializer that is also listed as an input is a
constant.

Dims that share a name must be equal in a run, and the names show in `Session.inputs` and
`Session.outputs`. Unnamed ones become `d0`, `d1` and so on, as do `?`, `*`, `-1` and `None`. Shapes
that the graph computes from other shapes stay proven, and are folded where they are static.

ONNX stores no size for an unknown dim. A static-only device is first asked at a small size that the
model takes; if none is found, the error asks for `input_shapes`.

## If, Loop and Scan

They run on the host, and their graphs are partitioned like any other. `max_loop_iterations` bounds
a run. A branch that cannot take the shapes at hand fails only when it is picked.

Exporters write `squeeze` as an If whose branches differ in rank. Where the rest of the graph takes
only one of the ranks, the model is planned for that one, and a run that picks the other is an
`InputError`. Where it takes both, fix the shapes with `input_shapes`.

## External data

It is read only from regular files inside the model's folder, so the model must be given by its
path. Absolute paths, `..` and links that lead out are refused. In a Hugging Face cache, a link to
one of the repository's blobs counts as inside.
"""
