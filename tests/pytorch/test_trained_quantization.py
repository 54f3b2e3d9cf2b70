"""A module that was trained for quantization keeps its scales, down to an Ethos-U's file."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session, UnsupportedError, fit
from delegate.formats import load_model
from tests.support.fitting import decibels, in_litert

pytestmark = pytest.mark.filterwarnings("ignore")  # PyTorch has deprecated the older flow
TRAINING, FRESH = torch.randn(2, 16, 3, 8, 8, generator=torch.Generator().manual_seed(0))
EXAMPLE = FRESH[:1]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.quantize, self.dequantize = quantization.QuantStub(), quantization.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())
        self.sum = torch.ao.nn.quantized.FloatFunctional()
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.5), nn.Linear(8, 5)
        )

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(self.quantize(x)), 2)
        return self.dequantize(self.head(self.sum.add(x, self.block(x))))


def prepared_eagerly(qconfig):
    module = Residual().train()
    module.qconfig = qconfig
    quantization.fuse_modules_qat(module, [["stem.0", "stem.1", "stem.2"]], inplace=True)
    return quantization.prepare_qat(module)


def trained(module):
    for _ in range(3):
        module(TRAINING)
    return module


def eager(backend):
    return trained(prepared_eagerly(quantization.get_default_qat_qconfig(backend)))


def traced(backend):
    mapping = quantization.get_default_qat_qconfig_mapping(backend)
    return trained(quantize_fx.prepare_qat_fx(Residual().train(), mapping, (EXAMPLE,)))


def tensors_of(module):
    return {name: x.tolist() for name, x in module.state_dict().items()}


def assert_fitted_whole(module, reference, scales):
    """`scales` are some that training has found."""
    before = tensors_of(module), module.training
    fitted = fit(module, Delegate(SimulatedDevice("ethos-u55")), example_inputs=EXAMPLE)
    assert (tensors_of(module), module.training) == before
    assert (fitted.failures, fitted.on_cpu) == ((), ())
    tensors = [x for x in load_model(fitted.content).graphs[0].tensors if x.is_quantized]
    found = np.concatenate([x.quantization.scales for x in tensors])
    for scale in scales:
        assert np.isclose(found, scale, rtol=1e-6, atol=0).any()
    run, pictures = in_litert(fitted.content), FRESH[:, None]
    wanted = [reference(x).detach().numpy() for x in pictures]
    assert decibels(np.array([run(x.numpy())[0] for x in pictures]), wanted) > 25


@pytest.mark.parametrize(
    ("prepare", "backend"), [(eager, "qnnpack"), (eager, "x86"), (traced, "qnnpack")]
)
def test_a_module_from_prepare_qat(prepare, backend):
    module = prepare(backend)
    reference = copy.deepcopy(module).eval().apply(quantization.disable_observer)
    quantizers = [m for m in module.modules() if isinstance(m, quantization.FakeQuantize)]
    scales = [scale for each in quantizers for scale in each.scale.tolist() if scale != 1]
    assert len(scales) >= 7
    assert_fitted_whole(module, reference, scales)


def test_a_module_from_pt2e_before_and_after_it_is_converted():
    pt2e = pytest.importorskip("torchao.quantization.pt2e")
    flow = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    xnnpack = pytest.importorskip("torchao.testing.pt2e._xnnpack_quantizer")
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_qat=True)
    any_batch = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(Residual().train(), (TRAINING,), dynamic_shapes=any_batch)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    module = trained(flow.prepare_qat_pt2e(program.module(), quantizer))
    converted = flow.convert_pt2e(copy.deepcopy(module))
    pt2e.move_exported_model_to_eval(converted)
    roundings = (n for n in converted.graph.nodes if ".quantize_per_tensor" in str(n.target))
    scales = [node.args[1] for node in roundings]
    assert len(scales) >= 5
    assert_fitted_whole(module, converted, scales)
    assert_fitted_whole(converted, converted, scales)


def test_the_module_of_an_exported_program_is_taken():
    module = torch.export.export(nn.Linear(8, 2), (EXAMPLE,)).module()
    (got,) = Session(module, example_inputs=EXAMPLE).run([EXAMPLE.numpy()]).values()
    np.testing.assert_allclose(got, module(EXAMPLE).detach(), atol=1e-5)


def test_a_converted_module_is_told_what_to_give():
    with pytest.raises(UnsupportedError, match=r"packed integer weights.*before convert"):
        Session(quantization.convert(eager("qnnpack").eval()), example_inputs=EXAMPLE)


def test_a_module_that_has_seen_no_data_is_refused():
    module = prepared_eagerly(quantization.get_default_qat_qconfig("qnnpack"))
    with pytest.raises(UnsupportedError, match="seen no data"):
        Session(module, example_inputs=EXAMPLE)


def test_more_than_8_bits_are_refused():
    wide = quantization.FakeQuantize.with_args(dtype=torch.qint32, quant_min=0, quant_max=65535)
    qconfig = quantization.QConfig(wide, quantization.default_weight_fake_quant)
    with pytest.raises(UnsupportedError, match="more than 8 bits; use an 8-bit qconfig"):
        Session(trained(prepared_eagerly(qconfig)), example_inputs=EXAMPLE)
