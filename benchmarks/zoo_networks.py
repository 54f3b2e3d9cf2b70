"""The zoo's PyTorch modules that no package has."""

import torch
from torch import nn
from torch.nn import functional


def block(inputs, outputs, size=3, stride=1, activation=nn.SiLU):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        half = outputs // 2
        self.entry, self.exit = block(inputs, outputs, 1), block(3 * half, outputs, 1)
        self.inner = nn.Sequential(block(half, half), block(half, half))

    def forward(self, x):
        kept, changed = self.entry(x).chunk(2, 1)
        return self.exit(torch.cat([kept, changed, changed + self.inner(changed)], 1))


class Detector(nn.Module):
    """In the style of YOLOv8: three levels, and boxes in pixels joined with scores from 0 to 1."""

    BINS, CLASSES, SIDE, STRIDES = 16, 20, 256, (8, 16, 32)

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(block(3, 16, 3, 2), block(16, 32, 3, 2), CrossStage(32, 32))
        self.down = nn.ModuleList(
            nn.Sequential(block(width // 2, width, 3, 2), CrossStage(width, width))
            for width in (64, 128, 256)
        )
        self.pooled = block(3 * 256, 256, 1)
        self.up = nn.ModuleList([CrossStage(256 + 128, 128), CrossStage(128 + 64, 64)])
        self.boxes, self.scores = (
            nn.ModuleList(
                nn.Sequential(block(width, 64), nn.Conv2d(64, outputs, 1))
                for width in (64, 128, 256)
            )
            for outputs in (4 * self.BINS, self.CLASSES)
        )
        for head in self.scores:
            nn.init.constant_(head[1].bias, -2)
        self.expectation = nn.Conv2d(self.BINS, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(self.BINS).float().view(1, -1, 1, 1)
        grids = [torch.arange(self.SIDE // stride) + 0.5 for stride in self.STRIDES]
        centres = [torch.cartesian_prod(grid, grid).flip(1) for grid in grids]
        strides = [torch.full([len(c)], s) for c, s in zip(centres, self.STRIDES, strict=True)]
        self.register_buffer("centres", torch.cat(centres).T[None])
        self.register_buffer("strides", torch.cat(strides).float()[None])

    def forward(self, x):
        fine = self.down[0](self.stem(x))
        middle = self.down[1](fine)
        coarse = self.down[2](middle)
        once = functional.max_pool2d(coarse, 5, 1, 2)
        coarse = self.pooled(torch.cat([coarse, once, functional.max_pool2d(once, 5, 1, 2)], 1))
        middle = self.up[0](torch.cat([functional.interpolate(coarse, scale_factor=2), middle], 1))
        fine = self.up[1](torch.cat([functional.interpolate(middle, scale_factor=2), fine], 1))
        levels = zip((fine, middle, coarse), self.boxes, self.scores, strict=True)
        joined = [torch.cat([boxes(y), scores(y)], 1).flatten(2) for y, boxes, scores in levels]
        bins, logits = torch.cat(joined, 2).split([4 * self.BINS, self.CLASSES], 1)
        weights = bins.reshape(len(x), 4, self.BINS, -1).transpose(2, 1).softmax(1)
        before, after = self.expectation(weights).reshape(len(x), 4, -1).chunk(2, 1)
        start, end = self.centres - before, self.centres + after
        boxes = torch.cat([(start + end) / 2, end - start], 1) * self.strides
        return torch.cat([boxes, logits.sigmoid()], 1)


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def pair(inputs, outputs):
            first = block(inputs, outputs, activation=nn.ReLU)
            return nn.Sequential(first, block(outputs, outputs, activation=nn.ReLU))

        self.down = nn.ModuleList(map(pair, (3, *widths), widths))
        self.up = nn.ModuleList(pair(3 * width, width) for width in widths[-2::-1])
        self.classes = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for stage in self.down[1:]:
            skips.append(stage(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for stage in self.up:
            x = functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
            x = stage(torch.cat([x, skips.pop()], 1))
        return self.classes(x)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.classes = kind(10, 64, batch_first=True), nn.Linear(64, 12)

    def forward(self, frames):
        return self.classes(self.layer(frames)[0][:, -1])


class Segmenter(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)["out"]


class SentenceEmbedding(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask[..., None].float()
        mean = (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        return functional.normalize(mean)


class ShortAudioEncoder(nn.Module):
    """Whisper's encoder insists on 30 s, so its layers are called here."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, mel):
        encoder = self.encoder
        x = functional.gelu(encoder.conv2(functional.gelu(encoder.conv1(mel)))).transpose(1, 2)
        x = x + encoder.embed_positions.weight[: x.shape[1]]
        for layer in encoder.layers:
            x = layer(x, None)
            x = x[0] if isinstance(x, tuple) else x
        return encoder.layer_norm(x)
