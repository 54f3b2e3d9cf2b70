"""A Delegate as a plug-in for LiteRT's own interpreter.

`LiteRtDelegate` plans the model when it is made, so a bad file, a bad `exclude` or `require_full`
raises here. Every `Delegate` option applies.

- `plan`: where each node runs, in the interpreter that used the plug-in last. Before there is one,
  the partitions are those of a `Session`.
- `fallbacks`: as on a `Session`.
- `error`: the exception behind the latest failure, such as a `DeviceError`, or `None`. A later
  success does not clear it.
- `close()`: frees the models on the device; its interpreters then fail. Also on leaving a `with`
  block.

Any number of interpreters, on any threads, may share a plug-in, and so its prepared models. Any
number of plug-ins may share a `Delegate`. An interpreter keeps what it needs alive, so they can all
be dropped in any order.

## Who runs what

Our planner chooses the nodes and LiteRT groups them. The device is asked about those groups, and
`max_partitions` and `min_partition_nodes` count them. LiteRT can make one more than a `Session`
would.

- What the device accepts is placed on `device`.
- LiteRT runs what is refused, excluded or over a limit, with the placement `cpu`. That covers nodes
  with no kernel here, such as its own custom ops, which have the reason `unsupported`.
- A node that a delegate earlier in the list takes is `cpu`, with the reason `other_delegate`.
- LiteRT runs control flow and resource variables, as `host`. Subgraphs are delegated like the main
  one.
- Nobody runs `folded` nodes at `invoke()`, unless they have the reason `litert`.
- A node that is refused at a new shape, or fails at prepare, runs on our CPU path, since LiteRT
  cannot take a node back.

A DEQUANTIZE of a constant joins each partition that reads it. LiteRT also runs it if one of its own
nodes does.

With the default resolver, XNNPACK takes what we leave, and its integer results are not those of the
reference kernels. Pass `experimental_op_resolver_type=OpResolverType.BUILTIN_REF` for exact ones.
With `experimental_preserve_all_tensors`, LiteRT makes a partition of every node.

## Shapes and state

- Nodes are chosen at the file's shapes. `resize_tensor_input` and signature runners work: shapes
  that the file leaves open need no new prepare on a device with dynamic shapes. Otherwise each
  partition is asked about and prepared again, and keeps its latest 8 sets of shapes.
- A partition takes its input shapes from LiteRT, whatever the file declares after a custom op.
- An output whose shape depends on data is one of LiteRT's dynamic tensors.
- Variable tensors stay in LiteRT's memory, so `reset_all_variables()` and `get_tensor` work, and a
  server that dies loses no state.
- LiteRT does not see that one node reads a variable tensor that another writes, and could reorder
  them around a partition. Unless they are in one partition, their subgraph is left to LiteRT, with
  the reason `shared_variable`. So is a node that uses a variable tensor that is also an input.

## Failures

No exception crosses into LiteRT. It is told the message, and raises `RuntimeError` from
`Interpreter(...)`, `allocate_tensors()` or `invoke()`. The exception itself is in `plug_in.error`.

With `on_error="fallback"`, each failure leaves an event and a warning. If a query fails, its nodes
are left to LiteRT for that interpreter; after a transient failure or a lost server, the next
interpreter asks again. If a prepare or a run fails, our CPU path finishes the partition. With
`"raise"` the call fails, and earlier partitions of that `invoke()` have updated their variables. An
interpreter of another model than the plug-in's always fails, with a `ModelError`.

Ctrl-C fails the call too, unless it comes after the last partition has run: the `RuntimeError`
names the `KeyboardInterrupt`, which is in `plug_in.error`. So does any exception from a signal
handler. A loop that catches `RuntimeError` should look there before it goes on.

Before the plug-in trusts a pointer, it checks that LiteRT's functions are where it expects them,
and compares each node, each tensor and the file's bytes with its own copy. It does those reads
through a system call, for which a wild pointer is an error. The layouts are in
`delegate/litert/abi.py`, and only `native.py` follows pointers.
"""

from delegate.litert import hook as hook  # first, since it says what is missing
from delegate.litert.plugin import LiteRtDelegate

__all__ = ["LiteRtDelegate"]
