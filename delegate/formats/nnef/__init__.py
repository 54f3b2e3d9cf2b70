"""Imports NNEF models, through Khronos's parser.

- A model that lacks tensor files can be planned and explained, with stand-in weights. `Session`
  refuses it with a `ModelError` that names the first missing file.
- `scalar` is float32, `integer` int32 and `logical` bool. Tensor files may hold floats of 16, 32 or
  64 bits, integers of 1 to 8, 16, 32 or 64 bits, or booleans. Each must have its declared shape.
- A dim of 0 or -1 in an `external` is unknown until the run. NNEF itself has no such mark.
- Each operation but `external` and `variable` is a node, named after its first result. A statement
  that calls one of the file's own fragments is one node, under the fragment's name. A fragment
  called inside a larger expression becomes a node for each operation of its body.
- `y = x;` needs the extension `KHR_enable_operator_expressions`; without it, write `y = copy(x);`.
  It is a `copy` node if `y` is an output or has an entry in `graph.quant`, and otherwise no node.
- A fragment without a body takes its function from `custom_ops`; `options` is its attributes in
  JSON.
- `update` keeps state on the host. The next run sees the new value, and `reset()` restores the
  file's.

## Operations

All standard operations are supported but the five on regions (`avg_roi_pool`, `max_roi_pool`,
`roi_resample`, `avg_roi_align`, `max_roi_align`). Convolutions have one to three spatial axes. A
vendor's `extension` is an `UnsupportedError` that names it.

- Broadcasting: a shorter shape gets trailing 1s, in `select` too: zeros of [2, 2] plus [1, 2] is
  [[1, 1], [2, 2]].
- Border `constant`, the default: zeros. They count towards a mean, and can be a pool's maximum.
  `ignore` leaves them out.
- Other borders in `deconv`, `debox`: they extend the input. `desample` drops what falls outside.
- `round`: halves go away from zero.
- `gelu`: `x * sigmoid(1.702 * x)`, as the standard library has it.
- Signs: `-x + 1.0` is `(-x) + 1.0`. Khronos's parser alone reads `-(x + 1.0)`, so its executor
  differs here.
- Unknown dims: a node is unsupported if its automatic padding cannot be worked out from its own
  inputs' shapes, as for a `constant` border on a pool after a strided layer.

## graph.quant

1. A variable stored as integers stands for the real values that its entry gives those codes, with
   one scale or several. Without an entry it is an error.
2. Every other tensor with an entry, inputs and outputs included, is rounded and clamped as that
   quantizer operation would do it. Tensors without one stay float32.
3. Inputs and outputs are always real values in float32.
4. Where an operation's operands and result have 8-bit `zero_point_linear_quantize` entries, it runs
   in integers, within one step of rule 2. That covers `conv`, `linear`, `add`, `sub`, `mul`,
   `relu`, `clamp` to a ReLU's bounds, `sigmoid`, `tanh` and `softmax`, and pools and moves that
   keep their input's entry. Each computed tensor needs one scale and the full range (not
   `symmetric`). Any other operation dequantizes, computes in float32 and rounds.

So a uint8 MobileNet converted from TFLite is bit-exact with the original, and runs on `ethos-u55`
but for the first and last nodes, which touch floats. A quantizer that is the file's own fragment,
and integers stored for `logarithmic_quantize`, are unsupported.

## Limits

- An archive: 2 GiB unpacked, 20,000 members, 16 KiB a header. No links, special files or paths that
  lead out.
- A variable's label: inside the model's folder, after following links.
- `graph.nnef`, `graph.quant`: 16 MiB of UTF-8 each, and 100,000 operations.
- The parser: 1 GiB, and 3 s of processor time plus 1 s for each 100 kB. It runs in a child process,
  as some texts crash it.
"""
