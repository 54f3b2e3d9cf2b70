"""`cache_dir` also keeps what a device's `serialize` gives, to prepare a partition sooner.

An entry is named as a query's is: by the partition with its weights, the device's info with its
`version`, and the options. If the device fails to prepare with one, it is asked without, and the
entry is replaced.
"""

from contextlib import suppress
from pathlib import Path

from delegate.cache_folder import CacheFolder
from delegate.device.client.checked import Prepared
from delegate.device.client.failures import LOST, TRANSIENT, FatalError
from delegate.device.protocol import serialized
from delegate.errors import DeviceError, ModelError
from delegate.ir.model import AcceleratorModel
from delegate.planner.cache import model_key
from delegate.planner.target import Target

_FORMAT_VERSION = 1


def prepared_with_cache(target: Target, model: AcceleratorModel, cache_dir: str) -> Prepared:
    device, options = target.device, target.compile_options
    try:
        key = model_key(model, ("prepared", _FORMAT_VERSION, target.info, options))
    except ModelError:  # the wire cannot carry it
        return Prepared(device, model, **options)
    folder = CacheFolder(Path(cache_dir))
    if content := folder.read(key, bytes):
        try:
            return Prepared(device, model, serialized=content, **options)
        except DeviceError as error:
            if isinstance(error, FatalError) or error.code in (*LOST, *TRANSIENT):
                raise
        folder.remove(key)
    prepared = Prepared(device, model, **options)
    with suppress(DeviceError):  # as from a server that is older than the call
        if content := serialized(device, prepared.handle):
            folder.write(key, content)
            folder.evict()
    return prepared
