"""`export -o OUT.onnx` writes standard ONNX at opset 21, or 23 if the model has an RMS norm.

**Quantization.** Each quantized op is a group: a DequantizeLinear on each input, the float op, and
a QuantizeLinear. Tensors keep their types, scales and zero points. A bias is int32, or float if it
does not fit. A fused activation is left out if the output's range does its work, and is otherwise a
group of its own. A result may differ by a step for each op, since ONNX rounds once. Where only the
weights are quantized, the op runs in float. A cast of a float that its integer type cannot hold is
undefined in ONNX. On x86 without VNNI, ONNX Runtime's fused int8 kernels saturate unless
`session.x64quantprecision` is set.

**Layout.** Inputs and outputs keep their layout. ONNX's convolutions and pools are channels-first,
so a channels-last model gets transposes at its edges, and where its own ops need that order.

**Whole ops** such as LayerNormalization, Gelu and LSTM stay whole. Attention is written as its
products and softmax, which more execution providers take. So are the parts of ops that we read as
parts, such as InstanceNormalization. Branches and loops become If and Loop.

**Refusals.** ONNX has no state between runs, and one entry point. So a model with variables is
refused, and one with several needs `--signature`. One error lists each node that has no ONNX form.

**External data.** If the weights pass 1 GiB in all, those of 1 KiB or more go in `OUT.onnx.data`.

**Metadata.** The op map, the pixel scaling and the layout record are in `metadata_props`, under the
names that they have in a TFLite file. Here the op map has `format_version` 1, the original `nodes`,
and `outputs`, which gives each node's originals by the name of its first output.
"""
