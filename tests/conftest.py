import gc
import os
import shutil
from xml.etree import ElementTree

import pytest
import torch
from toys import COLOURS, STORED_DIRECTORY, create_small_cnn, generate_tinted_images, render_plot

import foveate
from foveate.attacks.ensemble import protocol
from foveate.data.images import to_pillow
from foveate.report.plotting import Plot

# The toys are too small for threads to help, and the tests run in several processes.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
gc.set_threshold(100_000)  # each full collection traverses everything that was imported


@pytest.fixture(scope="session")
def trained_problem():
    """A small CNN that is trained to classify tints, with held-out images and labels."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = create_small_cnn()
        optimizer = torch.optim.Adam(network.parameters(), 0.01)
        for step in range(60):
            images, labels = generate_tinted_images(64, seed=step + 1)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
    optimizer.zero_grad()
    return network.eval(), *generate_tinted_images(60, seed=0)


@pytest.fixture(scope="session")
def classifier(trained_problem):
    return foveate.load_model(trained_problem[0], input_size=16, classes=COLOURS)


@pytest.fixture
def photo_directory(tmp_path):
    """Twelve images of several sizes in class directories."""
    root = tmp_path / "photos"
    for index in range(12):
        images, labels = generate_tinted_images(4, seed=index, size=(20 + index % 3 * 4, 24))
        class_directory = root / COLOURS[labels[index % 4]]
        class_directory.mkdir(parents=True, exist_ok=True)
        to_pillow(images[index % 4]).save(class_directory / f"{index}.png")
    return root


@pytest.fixture
def model_options(trained_problem, tmp_path):
    """Command-line options that load the trained CNN."""
    import toys

    torch.save(trained_problem[0].state_dict(), tmp_path / "weights.pt")
    (tmp_path / "classes.txt").write_text("\n".join(COLOURS))
    return [
        *(
            "--model",
            f"{toys.__file__}:create_small_cnn",
            "--weights",
            str(tmp_path / "weights.pt"),
        ),
        *("--input-size", "16", "--normalize", "none", "--classes", str(tmp_path / "classes.txt")),
        *("--device", "cpu"),
    ]


@pytest.fixture(scope="session")
def training_directory(tmp_path_factory):
    """Class directories to train on, in train/ and val/."""
    root = tmp_path_factory.mktemp("swatches")
    for seed, (split, count) in enumerate([("train", 128), ("val", 24)]):
        for index, (image, label) in enumerate(
            zip(*generate_tinted_images(count, seed, (36, 36)), strict=True)
        ):
            (root / split / COLOURS[label]).mkdir(parents=True, exist_ok=True)
            to_pillow(image).save(root / split / COLOURS[label] / f"{index}.png")
    return root


@pytest.fixture
def copy_stored_run(tmp_path):
    """A function that copies a stored run without its derived files, for a report to rebuild."""

    def copy_run(name):
        directory = shutil.copytree(STORED_DIRECTORY / name, tmp_path / name)
        for derived in ("summary.json", "results.parquet"):
            (directory / derived).unlink(missing_ok=True)
        shutil.rmtree(directory / "paper", ignore_errors=True)
        return directory

    return copy_run


@pytest.fixture
def boxed_directory(photo_directory):
    """`photo_directory` with a label file that gives each image a bounding box."""
    rows = [
        f"{path.parent.name}/{path.name},{path.parent.name},2,3,19,17"
        for path in photo_directory.glob("*/*")
    ]
    (photo_directory / "labels.csv").write_text(
        "\n".join(["file,label,xmin,ymin,xmax,ymax", *rows])
    )
    return photo_directory


@pytest.fixture(scope="session", autouse=True)
def plot_rendering_cache():
    """Cache SVG and PDF renderings by their titles, labels and legends, once per process.

    Rendering takes as long as a test's whole audit. `test_plots.py` disables this cache, and
    checks the plotted points.
    """
    rendered = {}

    def render_or_reuse(plot, file_format, **metadata):
        figure = plot.figure
        texts = [(axes.get_title(), axes.get_xlabel(), axes.get_ylabel()) for axes in figure.axes]
        texts += [text.get_text() for legend in figure.legends for text in legend.texts]
        if file_format == "png":
            return render_plot(plot, file_format, **metadata)
        if (key := (file_format, *texts)) not in rendered:
            content = render_plot(plot, file_format, **metadata)
            if file_format == "svg":
                assert ElementTree.fromstring(content).findall(".//{*}path")
            else:
                assert (content[:5], content.split()[-1]) == (b"%PDF-", b"%%EOF")
            rendered[key] = content
        return rendered[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plot, "_render", render_or_reuse)
        yield


def shorten_protocol():
    """Keep only the protocol's first stage, for tests that do not depend on attack strength."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(protocol, "DETERMINISTIC_STAGES", protocol.DETERMINISTIC_STAGES[:1])
        patch.setattr(protocol, "RANDOM_STAGES", protocol.RANDOM_STAGES[:1])
        yield


short_protocol = pytest.fixture(shorten_protocol, name="short_protocol")
module_short_protocol = pytest.fixture(
    shorten_protocol, name="module_short_protocol", scope="module"
)
