"""Writers and readers of small data sets, for the tests of `foveate.data` and of the commands."""

import io

import torch
from PIL import Image
from toys import COLOURS, generate_tinted_images

from foveate import Dataset
from foveate.data.images import to_pillow
from foveate.data.labels.classes import Classes

PETS = Classes(("cat", "dog"))
IMAGES, LABELS = generate_tinted_images(12, 0)


def write_images(root, *names, size=(40, 30)):
    """Write a PNG of one colour at each relative path, regardless of its suffix."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, (255, 0, 51)).save(root / name, "PNG")


def write_gray_classes(root, indices_by_name, image_count=3):
    """Write a directory for each class, in which the grey level is about 20 times its index."""
    for name, index in indices_by_name.items():
        (root / name).mkdir(parents=True)
        for number in range(image_count):
            Image.new("RGB", (4, 4), (20 * index + number,) * 3).save(root / name / f"{number}.png")
    return root


def write_gray_label_file(root, rows):
    """Write a grey image and a CSV row for each `(true class index, label text)` in `rows`."""
    for number, (index, _) in enumerate(rows):
        Image.new("RGB", (4, 4), (20 * index,) * 3).save(root / f"{number:02}.png")
    lines = [f"{number:02}.png,{label}" for number, (_, label) in enumerate(rows)]
    (root / "labels.csv").write_text("\n".join(["file,label", *lines]))
    return root


def create_gray_images(class_indices):
    return (torch.as_tensor(class_indices) * 20).byte().view(-1, 1, 1, 1).repeat(1, 3, 4, 4)


def classify_brightness(images, class_count=10):
    """Return logits in which class k matches the grey level 20 k."""
    return -100 * (images.mean((1, 2, 3))[:, None] - torch.arange(class_count) * 20 / 255) ** 2


def write_voc_annotation(path, label, box=(2, 3, 11, 21), database="Unknown", filename=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    edges = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"<annotation><filename>{filename}</filename>"
        f"<source><database>{database}</database></source>"
        f"<object><name>{label}</name><bndbox>{edges}</bndbox></object></annotation>"
    )


def encode_png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def create_hugging_face_dataset(names=COLOURS, labels=LABELS):
    import datasets

    features = datasets.Features(
        {"img": datasets.Image(), "label": datasets.ClassLabel(names=list(names))}
    )
    columns = {"img": list(map(to_pillow, IMAGES)), "label": labels.tolist()}
    return datasets.Dataset.from_dict(columns, features)


def read_chunk(data, classes=PETS):
    return next(Dataset.open(data, classes).chunks(100))


def read_labels(data):
    """Return each entry's fault, or else its unresolved label, by name."""
    return {entry.name: entry.fault or entry.label for entry in Dataset.open(data).read_entries()}
