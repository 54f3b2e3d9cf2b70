#!/usr/bin/env bash
# Installs the project from a wheel and from a git URL, each into a new environment without extras.
# Each then runs a model through gRPC, outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
cd "$scratch"

"$python" -m pip wheel --quiet --no-deps "$root"
git init --quiet --bare repo # of the working tree, so that uncommitted changes are tested too
git --git-dir repo --work-tree "$root" add --all
git --git-dir repo --work-tree "$root" -c user.name=test -c user.email= commit --quiet -m test

for source in npu_delegate-*.whl "git+file://$scratch/repo"; do
    "$python" -m venv --clear --without-pip env
    "$python" -m pip --python env/bin/python install --quiet --no-compile "$source"
    env/bin/python "$root/examples/classify_shapes.py" | grep "nothing on the CPU"
    env/bin/python - <<'PYTHON'
from pathlib import Path
from delegate.testing import ModelBuilder
b = ModelBuilder()
Path("model.tflite").write_bytes(b.build(b.op("RELU", b.input("x", [4]))))
PYTHON
    env/bin/delegate run model.tflite --device reference --require-full --on-error raise
done
