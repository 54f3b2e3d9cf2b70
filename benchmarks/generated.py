"""Random integer layers and networks, on which the cost model's constants are fitted."""

from functools import partial

from delegate.testing import ModelBuilder

FAMILIES = [
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "BATCH_MATMUL"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "MEAN", "ADD", "MUL", "MAXIMUM", "RELU", "TANH"),
    *("SOFTMAX", "CONCATENATION", "PAD", "TRANSPOSE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
]


def random_layer(op, rng):
    """A model of one op, in int8 or, one time in four, in int16."""
    wide = rng.random() < 0.25 and op != "BATCH_MATMUL"
    dtype, builder = "int16" if wide else "int8", ModelBuilder()
    height, width = (int(2 ** rng.uniform(2, 6)) for _ in range(2))
    depth, outputs = (int(rng.choice([3, 8, 16, 24, 32, 40, 64, 96, 128, 256])) for _ in range(2))
    size, stride = int(rng.choice([1, 3, 3, 5])), int(rng.choice([1, 1, 2]))
    image = [1, height, width, depth]

    def tensor(shape, name="x"):
        return builder.input(name, shape, dtype, scale=0.05)

    def weights(*shape):
        values = rng.normal(0, rng.uniform(5, 50), shape).clip(-127, 127).round()
        return builder.constant(values, "int8", scale=0.01)

    def bias(count):
        return builder.constant(
            rng.integers(-99, 99, count), "int64" if wide else "int32", scale=5e-4
        )

    def layer(*inputs, scale=0.05, **options):
        return builder.build(builder.op(op, *inputs, dtype=dtype, scale=scale, **options))

    window = {"stride": stride, "padding": "SAME"}
    match op:
        case "CONV_2D":
            kernel = weights(outputs, size, size, depth)
            return layer(tensor(image), kernel, bias(outputs), **window)
        case "DEPTHWISE_CONV_2D":
            kernel = weights(1, size, size, depth)
            return layer(tensor(image), kernel, bias(depth), depth_multiplier=1, **window)
        case "FULLY_CONNECTED":
            x = tensor([int(rng.choice([1, 1, 4, 16])), 4 * depth])
            return layer(x, weights(outputs, 4 * depth), bias(outputs))
        case "TRANSPOSE_CONV":
            shape, kernel = [1, 2 * height, 2 * width, outputs], weights(outputs, 3, 3, depth)
            return layer(shape, kernel, tensor(image), bias(outputs), stride=2, padding="SAME")
        case "BATCH_MATMUL":
            return layer(tensor([1, height, depth]), tensor([1, depth, width], "y"))
        case "MAX_POOL_2D" | "AVERAGE_POOL_2D":
            return layer(tensor(image), size=max(size, 2), **window)
        case "MEAN":
            return layer(tensor(image), [1, 2], keep_dims=True)
        case "ADD" | "MUL" | "MAXIMUM":
            return layer(tensor(image), tensor(image, "y"))
        case "CONCATENATION":
            return layer(tensor(image), tensor(image, "y"), axis=3)
        case "RELU":
            return layer(tensor(image))
        case "TANH":
            x = builder.input("x", image, dtype, scale=2**-12 if wide else 0.05)
            return layer(x, scale=2**-15 if wide else 2**-7)
        case "SOFTMAX":
            scale, zero_point = (2**-15, 0) if wide else (2**-8, -128)
            shape = [height, depth] if stride == 1 else [1, height * width, size + 1]
            return layer(tensor(shape), scale=scale, zero_point=zero_point, beta=1.0)
        case "PAD":
            return layer(tensor(image), [[0, 0], [1, 1], [1, 1], [0, 0]])
        case "TRANSPOSE" if stride == 1 and size != 3:
            return layer(tensor(image), [0, 2, 1, 3])
        case "TRANSPOSE":  # as at the start of a channels-first model
            return layer(tensor([1, size, 4 * height, 4 * width]), [0, 2, 3, 1])
        case _:
            return layer(tensor(image), [2 * height, 2 * width])


def random_network(rng):
    """An int8 classifier of random blocks, in which a compiler can fuse and prefetch."""
    builder, side = ModelBuilder(), int(rng.choice([24, 32, 48, 64, 96, 160]))
    op = partial(builder.op, dtype="int8", scale=0.05)

    def conv(x, outputs=None, size=1, stride=1, padding="SAME"):
        """Depthwise, without `outputs`."""
        depth = x.shape[-1]
        values = rng.normal(0, rng.uniform(15, 45), (outputs or 1, size, size, depth))
        kernel = builder.constant(values.clip(-127, 127).round(), "int8", scale=0.01)
        bias = builder.constant(rng.integers(-99, 99, outputs or depth), "int32", scale=5e-4)
        if outputs:
            return op("CONV_2D", x, kernel, bias, stride=stride, padding=padding)
        options = {"stride": stride, "padding": padding, "depth_multiplier": 1}
        return op("DEPTHWISE_CONV_2D", x, kernel, bias, **options)

    x = conv(
        builder.input("x", [1, side, side, int(rng.choice([1, 3, 3]))], "int8", scale=0.05),
        16,
        3,
        2,
    )
    for block in rng.integers(0, 7, rng.integers(3, 9)):
        depth, outputs = x.shape[-1], int(rng.choice([16, 24, 32, 48, 64, 96]))
        if block == 0:
            x = op("ADD", x, conv(conv(conv(x, 4 * depth), size=3), depth))
        elif block == 1:
            padded = op("PAD", x, [[0, 0], [1, 1], [1, 1], [0, 0]])
            x = conv(padded, outputs, 3, 2, "VALID")
        elif block == 2:
            x = op("CONCATENATION", conv(x, outputs), conv(x, outputs, 3), axis=3)
        elif block == 3:
            squeezed = conv(conv(op("MEAN", x, [1, 2], keep_dims=True), 8), depth)
            x = op("MUL", x, op("LOGISTIC", squeezed, scale=2**-8, zero_point=-128))
        elif block == 4:
            x = op("HARD_SWISH", conv(conv(x, size=5), outputs))
        elif block == 5:
            x = op("MAX_POOL_2D", conv(x, outputs, 3), size=2, stride=2, padding="SAME")
        else:
            x = op("LEAKY_RELU", conv(x, outputs, 3), alpha=0.1)
    scores = conv(op("MEAN", x, [1, 2], keep_dims=True), 10)
    return builder.build(op("SOFTMAX", scores, scale=2**-8, zero_point=-128, beta=1.0))
