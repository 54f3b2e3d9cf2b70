"""`fit` on pretrained models, with no options but their data and layout.

Each file is compiled by the `vela` command, and scored in LiteRT against the float model in ONNX
Runtime, on samples that the fit never saw.

Usage: python -m benchmarks.zoo [--folder FOLDER] [--most N] [MODEL]...
Models that the folder lacks are built first, which needs PyTorch, timm and transformers.
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from delegate import Delegate, fit
from delegate.text import table
from tests.support.fitting import Scores
from tests.support.vela import compile_all

U55, U85 = "ethos-u55-128", "ethos-u85-256"
ZOO = {
    "mobilenetv3": (U55, "agreement", 0.95),
    "efficientnet": (U55, "agreement", 0.97),
    "deit": (U85, "agreement", 0.97),
    "mobilenetv2": (U55, "agreement", 0.97),
    "resnet18": (U55, "agreement", 0.97),
    "minilm": (U85, "least cosine", 0.99),
    "whisper": (U85, "SQNR", 15),
    "detector": (U55, "SQNR of boxes and of scores", 25),
    "unet": (U55, "SQNR", 20),
    "deeplab": (U55, "SQNR", 20),
    "lstm": (U55, "SQNR", 20),
    "gru": (U55, "SQNR", 20),
}
"""For each model, its chip, its measure and the target."""
IN_LESS_FLASH = {"mobilenetv2": (0.8, 0.93), "resnet18": (0.7, 0.93)}
"""A share of the flash that the int8 file takes by Vela, and the target within it."""


def fitted_file(folder, name, **options):
    """Runs in a process of its own, so that the peak of memory is this fit's."""
    calibration = folder / f"{name}.calibration.npz"
    has_pictures = any(x.ndim == 5 for x in np.load(calibration).values())
    start = time.perf_counter()
    with Delegate(ZOO[name][0]) as npu:
        fitted = fit(
            folder / f"{name}.onnx", npu, calibration, channels_last=has_pictures, **options
        )
    seconds = time.perf_counter() - start
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return fitted.content, fitted.passed, fitted.narrow_cycles, seconds, gigabytes


def in_a_fresh_process(*arguments, **options):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(fitted_file, *arguments, **options).result()


def measure(kind, scores):
    if kind == "agreement":
        return scores.agreement()
    if kind == "least cosine":
        return scores.least_cosine()
    if kind == "SQNR":
        return scores.sqnr()
    return min(scores.sqnr(np.s_[:, :, :4]), scores.sqnr(np.s_[:, :, 4:]))


def score(folder, name, content, most, target):
    _, kind, _ = ZOO[name]
    test = {key: x[:most] for key, x in np.load(folder / f"{name}.test.npz").items()}
    figure = measure(kind, Scores((folder / f"{name}.onnx").read_bytes(), content, test))
    return f"{kind} {figure:.4g}{'' if figure >= target else ', MISSED'}"


def row(folder, name, most, against_16_bits):
    chip, _, target = ZOO[name]
    content, passed, narrow_cycles, seconds, gigabytes = in_a_fresh_process(folder, name)
    (folder / f"{name}.tflite").write_bytes(content)
    files = [content]
    if against_16_bits:
        files.append(in_a_fresh_process(folder, name, precision="int16")[0])
    compiled, *wide = compile_all(sys.executable, files, chip)
    return (
        name,
        "passed" if passed else "FAILED",
        score(folder, name, content, most, target),
        f"{compiled.cycles:,.0f}",
        f"{compiled.cycles / (narrow_cycles or compiled.cycles):.2f}",
        f"{compiled.cycles / wide[0].cycles:.2f}" if wide else "-",
        ", ".join(compiled.cpu_ops) or "-",
        f"{len(content) / 1e6:.1f}",
        f"{seconds:.0f}",
        f"{gigabytes:.1f}",
    )


def row_in_less_flash(folder, name, most):
    (chip, _, _), (share, target) = ZOO[name], IN_LESS_FLASH[name]
    narrow, *_ = in_a_fresh_process(folder, name, precision="int8")
    (whole,) = compile_all(sys.executable, [narrow], chip)
    flash = int(share * whole.flash_bytes)
    content, passed, _, seconds, gigabytes = in_a_fresh_process(folder, name, flash=flash)
    (compiled,) = compile_all(sys.executable, [content], chip)
    return (
        f"{name} in {share:.0%} of the flash",
        "passed" if passed and len(compiled.content) <= flash else "FAILED",
        score(folder, name, content, most, target),
        f"{compiled.cycles:,.0f}",
        f"{compiled.cycles / whole.cycles:.2f}",
        "-",
        ", ".join(compiled.cpu_ops) or "-",
        f"{len(content) / 1e6:.1f}",
        f"{seconds:.0f}",
        f"{gigabytes:.1f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ZOO))
    parser.add_argument("--folder", type=Path, default=Path("build/zoo"))
    parser.add_argument("--most", type=int, help="Score on only so many samples.")
    parser.add_argument("--no-16-bits", action="store_true", help="Skip the all-16-bit fits.")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    rows = [
        ("Model", "Fit", "Score", "Cycles", "÷ int8", "÷ int16", "On the CPU", "MB", "s", "GiB")
    ]
    for name in arguments.models:
        if not (arguments.folder / f"{name}.onnx").exists():
            from benchmarks.zoo_models import build

            build(name, arguments.folder)
        rows.append(row(arguments.folder, name, arguments.most, not arguments.no_16_bits))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
        if name in IN_LESS_FLASH:
            rows.append(row_in_less_flash(arguments.folder, name, arguments.most))
    print("\n".join(table(rows)))
    sys.exit(any("MISSED" in each[2] or each[1] == "FAILED" for each in rows[1:]))


if __name__ == "__main__":
    main()
