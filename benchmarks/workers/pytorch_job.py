"""The default recipe as a well-written PyTorch script: threads, folded batch norm, cached features.

It does less than `jaxcovid train`: no duplicate search, checks, intervals, saved model or report.
Given folds and seeds, it loops over them in one process, on the same cached features.
On a CPU it is best run eagerly: on a few thousand images `torch.compile` costs more than it saves.
"""

import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.workers.protocol import once

EPOCHS, BATCH, GRID = 24, 64, 4


def timed(case):
    arguments = [sys.executable, "-m", __name__, json.dumps(case)]
    return once(lambda: {"accuracy": subprocess.check_output(arguments, text=True).split()[-1]})


def main(data, pretrained, folds=0, seeds=1, compiled=False, **_):
    import numpy as np
    import timm
    import torch
    from PIL import Image
    from torch import nn

    from benchmarks.workers.fusers import lambda_of, vectorised
    from benchmarks.workers.pytorch import DEVICE, ConvLSTMHead, fold_batch_norm, normalised, placed

    data = Path(data)
    paths = sorted(path for path in data.rglob("*") if path.suffix in (".jpg", ".png"))
    labels = torch.tensor(
        np.unique([p.relative_to(data).parts[0] for p in paths], return_inverse=True)[1]
    )
    order = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0))
    splits = [order.tensor_split([int(0.15 * len(paths)), int(0.25 * len(paths))])]
    if folds:
        rests = [(test, order[~torch.isin(order, test)]) for test in order.tensor_split(folds)]
        splits = [(test, *rest.tensor_split([len(rest) // 10])) for test, rest in rests]
    bfloat16 = DEVICE == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported()

    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
    torch._dynamo.config.recompile_limit = 64  # for each member and each length of a batch

    def fastest(function, mode=None):
        return torch.compile(function, dynamic=False, mode=mode) if compiled else function

    def read(path):
        return np.asarray(
            Image.open(path).convert("L").resize((224, 224), Image.Resampling.BILINEAR)
        )

    def extract(name, pixels):
        model = fold_batch_norm(timm.create_model(name, pretrained=pretrained).eval())
        if name.startswith("resnet"):
            trunk = nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool, model.layer1)
        else:
            trunk = nn.Sequential(model.conv_stem, model.bn1, *model.blocks[:4])
        trunk, dtype = placed(trunk), torch.bfloat16 if bfloat16 else torch.float32
        trunk.to(dtype)

        @torch.no_grad()
        @fastest
        def pooled(batch):
            return nn.functional.adaptive_avg_pool2d(
                trunk(normalised(batch).to(dtype)), GRID
            ).float()

        # Small batches stay in a CPU's cache.
        return torch.cat([pooled(batch) for batch in pixels.split(4 if DEVICE == "cpu" else 128)])

    @functools.cache
    def head_for(channels):
        """One for all folds and seeds, so that its CUDA graphs are recorded once."""
        pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2)
        layers = nn.BatchNorm2d(channels, affine=False), ConvLSTMHead(channels, 128), *pooled
        head = placed(nn.Sequential(*layers, nn.Linear(128, int(labels.max()) + 1)))
        mode = "reduce-overhead" if DEVICE == "cuda" else None
        return head, fastest(lambda x, y: nn.functional.cross_entropy(head(x), y), mode)

    def fit(x, y, test, validation, train):
        head, batch_loss = head_for(x.shape[1])
        head.apply(lambda layer: getattr(layer, "reset_parameters", int)())
        optimiser = torch.optim.AdamW(head.parameters(), 3e-3, weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimiser, EPOCHS * (len(train) // BATCH + 1)
        )
        best = (float("inf"),)
        for _ in range(EPOCHS):
            head.train()
            for rows in train[torch.randperm(len(train))].to(DEVICE).split(BATCH):
                optimiser.zero_grad()
                batch_loss(x[rows], y[rows]).backward()
                optimiser.step()
                schedule.step()
            with torch.no_grad():
                loss = nn.functional.cross_entropy(head.eval()(x[validation]), y[validation]).item()
            if loss < best[0]:
                best = loss, {key: value.clone() for key, value in head.state_dict().items()}
        head.load_state_dict(best[1])
        with torch.no_grad():
            return [head(x[rows]).softmax(1).cpu().numpy() for rows in (validation, test)]

    cache = Path(os.environ["JAXCOVID_CACHE"]) / "features.pt"
    if not cache.exists():
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            pixels = torch.from_numpy(np.stack(list(pool.map(read, paths)))).to(DEVICE)
        names = ("resnet50.a1_in1k", "efficientnet_b0.ra_in1k", "mobilenetv2_100.ra_in1k")
        torch.save([extract(name, pixels) for name in names], cache)
    features, candidates = (
        torch.load(cache),
        np.random.default_rng(0).uniform(0.05, 0.95, (1000, 3)),
    )

    def accuracy(scores, rows, densities):
        fused = vectorised("sugeno", scores, densities, lambda_of(densities))()
        return ((fused + 1e-6 * scores.mean(0)).argmax(1) == labels[rows].numpy()).mean()

    def fused_accuracy(seed, test, validation, train):
        torch.manual_seed(seed)
        fits = (fit(x, labels.to(DEVICE), test, validation, train) for x in features)
        fitting, scored = map(np.stack, zip(*fits, strict=True))
        return accuracy(
            scored, test, max(candidates, key=lambda d: accuracy(fitting, validation, d))
        )

    print(
        f"{np.mean([fused_accuracy(seed, *split) for seed in range(seeds) for split in splits]):.4f}"
    )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
