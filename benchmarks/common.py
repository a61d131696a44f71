"""Shared code of the benchmarks: options, images, timing and result files."""

import argparse
import importlib
import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median
from unittest.mock import MagicMock

import cpuinfo
import pandas as pd
import torch

import foveate
from foveate.foveations.crops import preprocess_images
from foveate.results.formatting import format_accuracy, format_difference
from foveate.results.statistics import estimate_accuracy, estimate_paired_difference

RUN_COUNT = 3


def create_parser(description, image_count):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="labelled images")
    parser.add_argument("--images", type=int, default=image_count, help="number of images")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--weights", type=Path, help="local weights for ResNet-18")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    return parser


def load_sample(data, model, count, device):
    """Return a seeded sample at the network's input size, as the peer libraries need it."""
    chunks = list(foveate.Dataset.open(data, model.classes).sample(count).chunks(32))
    images = [preprocess_images(chunk.images.to(device), model.framing).pixels for chunk in chunks]
    return torch.cat(images), torch.cat([chunk.labels for chunk in chunks]).to(device)


def load_first_images(data, model, count, device):
    """Return the first images in the standard order, at the network's input size."""
    chunk = foveate.Dataset.open(data, model.classes).first_images(count)
    images = preprocess_images(chunk.images.to(device), model.framing).pixels
    return images, chunk.labels.to(device)


def time_call(function, *args, **kwargs):
    """Return the elapsed seconds and the result."""

    def read_clock():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = read_clock()
    result = function(*args, **kwargs)
    return read_clock() - start, result


def time_median_call(function, *args):
    """Return the seconds and the result of the call with the median time."""
    calls = sorted((time_call(function, *args) for _ in range(RUN_COUNT)), key=lambda call: call[0])
    return calls[RUN_COUNT // 2]


def measure_median_seconds(function, *args, repeats=RUN_COUNT):
    return median(time_call(function, *args)[0] for _ in range(repeats))


def measure_min_seconds(function, *args, repeats):
    return min(time_call(function, *args)[0] for _ in range(repeats))


def apply_in_batches(function, images, labels, batch_size):
    batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
    return torch.cat([function(*batch) for batch in batches])


def compute_correct(model, images, labels):
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return apply_in_batches(lambda x, y: model(x).argmax(1) == y, images, labels, 32)


def format_mean_accuracy(correct):
    return format_accuracy(estimate_accuracy(correct.cpu()))


def format_paired_difference(accuracies, reference):
    return format_difference(estimate_paired_difference(accuracies, reference))


def build_command(*arguments):
    return [sys.executable, "-m", "foveate", *map(str, arguments)]


def import_adv_lib():
    sys.modules.setdefault("visdom", MagicMock())  # adv-lib imports it only for plotting
    return importlib.import_module("adv_lib.attacks")


def get_results_path(name, options):
    return options.out / f"{name}-{'cpu' if options.device == 'cpu' else 'cuda'}.json"


def save_results(name, options, rows, packages=()):
    """Write `rows` with the hardware and the versions of torch and `packages`, and print them."""
    if options.device == "cpu":
        hardware = f"{cpuinfo.get_cpu_info()['brand_raw']}, threads: {torch.get_num_threads()}"
    else:
        hardware = torch.cuda.get_device_name()
    has_image_counts = any("images" in row for row in rows)
    record = {
        "hardware": hardware,
        **({"images": options.images} if options.images and not has_image_counts else {}),
        "versions": {package: version(package) for package in ("torch", *packages)},
        "rows": rows,
    }
    options.out.mkdir(parents=True, exist_ok=True)
    get_results_path(name, options).write_text(json.dumps(record, indent=1) + "\n")
    print(pd.DataFrame(rows).round(3).to_string(index=False))


def merge_results(name, options, rows, keys, packages=()):
    """Save `rows`, and keep each stored row that differs from all of them in one of `keys`."""
    path = get_results_path(name, options)
    stored_rows = json.loads(path.read_text())["rows"] if path.exists() else []
    new_keys = {tuple(map(row.get, keys)) for row in rows}
    other_rows = [row for row in stored_rows if tuple(map(row.get, keys)) not in new_keys]
    save_results(name, options, other_rows + rows, packages)
