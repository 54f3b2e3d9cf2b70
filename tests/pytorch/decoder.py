"""SmolLM2-135M with a cache, exported from PyTorch and cut to 4 bits by ONNX Runtime."""

import sys

import onnx
import onnxscript.optimizer
import torch
import transformers
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def write(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.float32, attn_implementation="eager"
    )
    config, dim = model.config, torch.export.Dim
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 0)
    count = 2 * config.num_hidden_layers
    past = [torch.zeros(1, config.num_key_value_heads, 5, config.head_dim) for _ in range(count)]
    length = dim("past", max=4096)
    program = torch.onnx.export(
        Step(model).eval(),
        (torch.ones(1, 3, dtype=torch.int64), past),
        input_names=["ids", *(f"past.{i}" for i in range(count))],
        output_names=["logits", *(f"present.{i}" for i in range(count))],
        dynamic_shapes=({1: dim("tokens", max=4096)}, [{2: length}] * count),
        optimize=False,
        verbose=False,
    )
    onnxscript.optimizer.optimize_ir(program.model, input_size_limit=2**30, output_size_limit=2**30)
    quantizer = MatMulNBitsQuantizer(program.model_proto, block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


if __name__ == "__main__":
    write(sys.argv[1])
