"""Builds the zoo's models and their samples. It needs PyTorch, and downloads the weights.

Each builder gives a module, samples to calibrate on, and others to score on. Samples are arrays by
input name, with the sample along the first axis.
"""

import re
import wave
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch

from benchmarks import zoo_networks as networks
from delegate.formats import pytorch
from tests.support.data import data_file
from tests.support.imagenet import pictures

RATE = 16_000


def classifier(name):
    import timm

    module = timm.create_model(name, pretrained=True)
    return module, pictures("calibration"), pictures("test")


def seeded(make, side):
    """Its batch norms have seen the calibration pictures."""
    torch.manual_seed(0)
    module, calibration = make(), pictures("calibration", side)
    for norm in module.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = None
    with torch.no_grad():
        for batch in torch.from_numpy(calibration["x"][:40, 0]).split(20):
            module.train()(batch)
    return module, calibration, pictures("test", side, most=20)


def deeplab():
    from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

    return networks.Segmenter(deeplabv3_mobilenet_v3_large(weights_backbone=None))


def recurrent(kind):
    """On the features of spoken keywords."""
    torch.manual_seed(0)
    features = np.load(data_file("data/keywords_test.npz"))["features"].reshape(-1, 1, 49, 10)
    frames = ((features - features.mean((0, 1, 2))) / features.std((0, 1, 2))).astype(np.float32)
    return networks.Recurrent(kind), {"frames": frames[:100]}, {"frames": frames[100:200]}


def sentence_embedding(name):
    """On sentences of Python's own manual."""
    from transformers import AutoModel, AutoTokenizer

    prose = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"[A-Z][a-z]+(?:,? [a-z]+){4,30}\.", prose)))
    chosen = np.random.default_rng(0).permutation(sentences)[:200].tolist()
    tokens = AutoTokenizer.from_pretrained(name)(
        chosen, padding="max_length", truncation=True, max_length=32, return_tensors="np"
    )
    inputs = {key: tokens[key][:, np.newaxis] for key in ("input_ids", "attention_mask")}
    module = networks.SentenceEmbedding(AutoModel.from_pretrained(name))
    return module, *({key: x[half::2] for key, x in inputs.items()} for half in (0, 1))


def audio_encoder(name):
    """On 2 s each of the public recordings, mixed at other speeds and levels."""
    from transformers import WhisperFeatureExtractor, WhisperModel

    recordings = []
    for path in sorted(data_file("models/inputs").glob("*.wav")):
        with wave.open(str(path)) as file:
            recordings.append(np.frombuffer(file.readframes(10 * RATE), np.int16) / 2**15)
    rng = np.random.default_rng(0)
    clips = rng.normal(0, 1e-3, (120, 2 * RATE))
    for clip in clips:
        for index in rng.integers(len(recordings), size=2):
            sound = recordings[index]
            times = np.arange(2 * RATE) * rng.uniform(0.8, 1.25) + rng.uniform(
                -RATE, len(sound) / 2
            )
            clip += rng.uniform(0.2, 1) * np.interp(times, np.arange(len(sound)), sound, 0, 0)
    extractor = WhisperFeatureExtractor.from_pretrained(name)
    mels = extractor(list(clips), sampling_rate=RATE, max_length=2 * RATE).input_features
    mels = np.float32(mels)[:, np.newaxis]
    module = networks.ShortAudioEncoder(WhisperModel.from_pretrained(name).encoder)
    return module, {"mel": mels[:100]}, {"mel": mels[100:]}


BUILDERS = {
    "mobilenetv3": partial(classifier, "mobilenetv3_small_100.lamb_in1k"),
    "efficientnet": partial(classifier, "efficientnet_b0.ra_in1k"),
    "deit": partial(classifier, "deit_tiny_patch16_224.fb_in1k"),
    "mobilenetv2": partial(classifier, "mobilenetv2_100.ra_in1k"),
    "resnet18": partial(classifier, "resnet18.a1_in1k"),
    "minilm": partial(sentence_embedding, "sentence-transformers/all-MiniLM-L6-v2"),
    "whisper": partial(audio_encoder, "openai/whisper-tiny"),
    "detector": partial(seeded, networks.Detector, networks.Detector.SIDE),
    "unet": partial(seeded, networks.UNet, 96),
    "deeplab": partial(seeded, deeplab, 224),
    "lstm": partial(recurrent, torch.nn.LSTM),
    "gru": partial(recurrent, torch.nn.GRU),
}


def build(name, folder):
    """Writes NAME.onnx, NAME.calibration.npz and NAME.test.npz."""
    module, calibration, test = BUILDERS[name]()
    example = tuple(torch.from_numpy(x[0].copy()) for x in calibration.values())
    np.savez(folder / f"{name}.calibration.npz", **calibration)
    np.savez(folder / f"{name}.test.npz", **test)
    (folder / f"{name}.onnx").write_bytes(pytorch.as_file(module.eval(), example))
