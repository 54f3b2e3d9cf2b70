"""Keeps groups of nodes from a provider, and puts them back into its compiled file.

ONNX Runtime has no option that keeps one node on the CPU and that QNN follows. So while the
provider compiles, ops on sequences stand in for the group. They are never run. They only make each
output, whose type comes from a placeholder input, depend on all the group's inputs. Once a file has
EPContext nodes, the provider takes no others from it.
"""

from collections.abc import Iterable, Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from accelerator_server.backends.onnxruntime.faults import FaultyGroup
from delegate.formats.onnx.editing import parsed
from delegate.formats.onnx.nodes import opsets_of
from delegate.formats.onnx.order import in_running_order, tensors_read_by
from delegate.ir.tensors import SMALL_TYPES

PREFIX = "#stand-in#"
"""Starts the name of each node and tensor that is made here."""

_FIRST_OPSET_WITH_SEQUENCES = 11


class StandIns:
    def __init__(
        self, model: ModelProto, nodes: Sequence[NodeProto], groups: Iterable[FaultyGroup]
    ) -> None:
        """`nodes` are the model's, by id, and have distinct names."""
        constants = {tensor.name: tensor for tensor in model.graph.initializer}
        possible = (g for g in groups if _can_be_withheld(model, nodes, g))
        made = {group: _StandIn(group, nodes, constants) for group in possible}
        self.groups = [group for group, stand_in in made.items() if stand_in.has_inputs]
        self._stand_ins = [made[group] for group in self.groups]
        self.model = self._without_groups(model, nodes) if self.groups else model
        """What the provider is to compile."""

    def _without_groups(self, model: ModelProto, nodes: Sequence[NodeProto]) -> ModelProto:
        own = {nodes[i].name for group in self.groups for i in group.own}
        sources = {nodes[i].name for group in self.groups for i in group.sources}
        kept = [node for node in model.graph.node if node.name not in own]
        kept += [node for stand_in in self._stand_ins for node in stand_in.nodes()]
        needed = {info.name for info in model.graph.output}.union(*map(tensors_read_by, kept))
        edited = ModelProto()
        edited.CopyFrom(model)
        _set_nodes(edited.graph, (n for n in kept if n.name not in sources or needed & {*n.output}))
        for stand_in in self._stand_ins:
            stand_in.add_placeholders(edited.graph)
        return edited

    def put_back(self, compiled: bytes) -> bytes:
        if not self.groups:
            return compiled
        model = parsed(compiled)
        graph = model.graph
        by_name = {node.name: node for node in graph.node}
        writers = {name: node for node in graph.node for name in node.output}
        nodes = [node for node in graph.node if not node.name.startswith(PREFIX)]
        for infos in (graph.input, graph.value_info):
            for position in reversed(range(len(infos))):
                if infos[position].name.startswith(PREFIX):
                    del infos[position]
        for stand_in in self._stand_ins:
            nodes += stand_in.real_nodes(by_name, writers)
            graph.initializer.extend(stand_in.constants())
        _set_nodes(graph, nodes)
        return model.SerializeToString()


class _StandIn:
    def __init__(
        self, group: FaultyGroup, nodes: Sequence[NodeProto], constants: Mapping[str, TensorProto]
    ) -> None:
        self._name = f"{PREFIX}{nodes[group.own[0]].name}"
        self._suffix = f"/on_cpu_{group.own[0]}"
        self._members = [nodes[i] for i in (*group.sources, *group.own)]
        self._outputs = group.outputs
        written = {name for node in self._members for name in node.output}
        read = dict.fromkeys(name for node in self._members for name in node.input if name)
        self._constants = [constants[name] for name in read if name in constants]
        self._inputs = [name for name in read if name not in written and name not in constants]

    @property
    def has_inputs(self) -> bool:
        return bool(self._inputs)

    def add_placeholders(self, graph: GraphProto) -> None:
        for position, y in enumerate(self._outputs):
            shape = [dim if isinstance(dim, int) else None for dim in y.shape]
            code = helper.np_dtype_to_tensor_dtype(y.dtype)
            graph.input.append(helper.make_tensor_value_info(self._like(position), code, shape))
            # A shape does not pass through a sequence, and a provider needs it for the next node.
            info = helper.make_tensor_value_info(y.name, code, shape)
            declared = [each for each in (*graph.output, *graph.value_info) if each.name == y.name]
            for each in declared or [graph.value_info.add()]:
                each.CopyFrom(info)

    def nodes(self) -> list[NodeProto]:
        made = []

        def add(op: str, inputs: Sequence[str], role: str, output: str = "") -> str:
            name = f"{self._name} {role}"
            made.append(helper.make_node(op, inputs, [output or name], name))
            return output or name

        lengths = [
            add("SequenceLength", [add("SequenceConstruct", [x], f"input {i}")], f"length {i}")
            for i, x in enumerate(self._inputs)
        ]
        for position, y in enumerate(self._outputs):
            like = self._like(position)
            sequence = add("SequenceConstruct", [like], f"start {position}")
            for i, length in enumerate(lengths):
                sequence = add("SequenceInsert", [sequence, like, length], f"insert {position} {i}")
            add("SequenceAt", [sequence, lengths[0]], f"output {position}", y.name)
        return made

    def real_nodes(
        self, by_name: Mapping[str, NodeProto], writers: Mapping[str, NodeProto]
    ) -> list[NodeProto]:
        """Between the tensors that the stand-in has in the compiled file, which ONNX Runtime may
        have renamed. Their other tensors get new names, since groups can share sources."""
        roles = {
            position: f"{self._name} output {position}" for position in range(len(self._outputs))
        }
        live = {position: by_name[role] for position, role in roles.items() if role in by_name}
        if not live:  # ONNX Runtime has folded all that read it
            return []
        names = {"": ""}
        names |= {self._outputs[position].name: node.output[0] for position, node in live.items()}
        for i, x in enumerate(self._inputs):
            length = writers[by_name[f"{self._name} insert {min(live)} {i}"].input[2]]
            names[x] = writers[length.input[0]].input[0]
        copies = []
        for member in self._members:
            copy = NodeProto()
            copy.CopyFrom(member)
            copy.name += self._suffix
            for tensors in (copy.input, copy.output):
                tensors[:] = [names.get(name, name + self._suffix) for name in tensors]
            copies.append(copy)
        return copies

    def constants(self) -> list[TensorProto]:
        copies = []
        for constant in self._constants:
            copy = TensorProto()
            copy.CopyFrom(constant)
            copy.name += self._suffix
            copies.append(copy)
        return copies

    def _like(self, position: int) -> str:
        return f"{self._name} like {position}"


def _can_be_withheld(model: ModelProto, nodes: Sequence[NodeProto], group: FaultyGroup) -> bool:
    """The compiled file keeps no functions, and a sequence holds no types below 8 bits."""
    opset = opsets_of(model.opset_import).get("", 0)
    functions = {(function.domain, function.name) for function in model.functions}
    return (
        opset >= _FIRST_OPSET_WITH_SEQUENCES
        and max(group.own) < len(model.graph.node)  # it is in the main graph
        and all((nodes[i].domain, nodes[i].op_type) not in functions for i in group.own)
        and all(y.dtype.name not in SMALL_TYPES for y in group.outputs)
    )


def _set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    ordered = in_running_order(GraphProto(node=nodes))
    del graph.node[:]
    graph.node.extend(ordered)
