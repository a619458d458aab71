"""Fixed samples of public tile data sets, read from git repositories that hold copies of them.

Clone each repository in `DATASETS` from GitHub to DATA/repositories/NAME; a bare clone is enough.
A sample is the first files of each class in the order of their hashes, and is cached in DATA.
"""
# ruff: noqa: E501

import io
import re
import subprocess
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import Image


class Dataset(NamedTuple):
    repository: str
    pattern: str  # matches an image's path; the group "label" is its class
    images_per_class: int | None
    size: int


PLANKTON_CLASSES = (
    "trichodesmium_(puff|bowtie|tuft)|copepod_(calanoid|cyclopoid_oithona(_eggs)?)"
    "|acantharia_protist|chaetognath_(non_)?sagitta|hydromedusae_solmaris|appendicularian_s_shape"
    "|protist_noctiluca"
)
DATASETS = {
    "eurosat": Dataset("FlyBulll/Baris_Cem_Bostancioglu_EuroSAT_RGB", r"data/raw/eurosat/2750/(?P<label>\w+)/.*\.jpg", 120, 64),
    "rsscn7": Dataset("palewithout/RSSCN7", r"(?P<label>[a-g][A-Z]\w+)/.*\.jpg", 100, 128),
    "uc-merced": Dataset("jordipp01/practica2.2_RNA_datos", r"UCMerced_LandUse/Images/(?P<label>\w+)/.*\.tif", 50, 128),
    "kather": Dataset("toelt-llc/HSLU-Computer-Vision-Lab", r"data/Kather_texture_2016_image_tiles_5000/(?P<label>\w+)/.*\.tif", 100, 96),
    "malaria": Dataset("SofiaDandjee/data", r"cell_images/(?P<label>\w+)/.*\.png", 300, 64),
    "pbc": Dataset("AuralinACC/Blood-Cell-Classification", r"PBC_dataset_normal_DIB/(?P<label>\w+)/[A-Z]+_\d+\.jpg", 100, 128),
    "plankton": Dataset("Jaime-Rangel/Alexnet_Matlab", rf"train/(?P<label>{PLANKTON_CLASSES})/\d+\.jpg", 80, 64),
    "kth-tips": Dataset("LeoHaoVIP/Texture-Classification-Based-on-Filter-Banks", r"KTH_TIPS_GRAY/(?P<label>\w+)/.*\.png", 80, 128),
    "neu": Dataset("paub21/neu_surface_classification", r"NEU-CLS/\w+/(?P<label>[^/]+)/.*\.bmp", 100, 128),
    "gc10": Dataset("PerceptiLabs/Metal-Defects", r"data/(?P<label>\w+)/.*\.jpeg", 100, 128),
    "elpv": Dataset("zae-bayern/elpv-dataset", r"src/elpv_dataset/data/(?P<label>images/.*\.png)", 300, 128),
    "eurosat-bands": Dataset("shrey160/EuroSAT_MS_Deep_Learning", r"data/Euro_MS_Test_red/\w+/(?P<label>\w+)/.*\.tif", None, 64),
}  # fmt: skip
MIN_CLASS_SIZE = 60  # smaller classes are dropped from a sample


def run_git(repository, *arguments, stdin=None):
    command = ["git", "-C", str(repository), *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, check=True).stdout


def read_elpv_labels(repository):
    """Return the class of each cell that is certainly functional (0) or certainly defective (1)."""
    table = run_git(repository, "show", "HEAD:src/elpv_dataset/data/labels.csv").decode()
    rows = [line.split() for line in table.splitlines()]
    return {row[0]: row[1] for row in rows if float(row[1]) in (0, 1)}


def list_blobs_by_class(repository, name):
    """Return each class's distinct blobs in hash order. A blob with two labels is dropped."""
    class_names = read_elpv_labels(repository) if name == "elpv" else None
    labels_by_blob = defaultdict(set)
    for entry in run_git(repository, "ls-tree", "-rz", "HEAD").decode().split("\0")[:-1]:
        header, path = entry.split("\t", 1)
        if match := re.fullmatch(DATASETS[name].pattern, path):
            label = match["label"] if class_names is None else class_names.get(match["label"])
            labels_by_blob[header.split()[2]].add(label)
    blobs_by_class = defaultdict(list)
    for blob, (label, *other_labels) in sorted(labels_by_blob.items()):
        if label is not None and not other_labels:
            blobs_by_class[label].append(blob)
    return dict(sorted(blobs_by_class.items()))


def iter_files(data_directory, name, images_per_class=None):
    """Yield the label and the content of each file of a sample, or of the whole set."""
    repository = data_directory / "repositories" / name
    for label, blobs in list_blobs_by_class(repository, name).items():
        if images_per_class and len(blobs) < MIN_CLASS_SIZE:
            continue
        request = "\n".join(blobs[:images_per_class]).encode()
        stream = io.BytesIO(run_git(repository, "cat-file", "--batch", stdin=request))
        while header := stream.readline():
            yield label, io.BytesIO(stream.read(int(header.split()[-1]) + 1)[:-1])


def read_images(data_directory, name, size, images_per_class=None):
    """Return uint8 images, with one channel if they are grey, and their labels."""
    images, labels = [], []
    for label, file in iter_files(data_directory, name, images_per_class):
        image = Image.open(file).convert("RGB").resize((size, size), Image.Resampling.BILINEAR)
        images.append(np.asarray(image))
        labels.append(label)
    images = np.stack(images)
    is_grey = np.abs(images[::10, ..., 0].astype(int) - images[::10, ..., 1]).mean() < 0.2
    return images[..., :1] if is_grey else images, np.array(labels)


def load_sample(data_directory, name, size=None):
    """Return the images and labels of a sample, at `size` pixels or at the set's own size."""
    dataset, path = DATASETS[name], data_directory / f"tiles{size or ''}" / f"{name}.npz"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        sample = read_images(data_directory, name, size or dataset.size, dataset.images_per_class)
        np.savez(path, images=sample[0], labels=sample[1])
    with np.load(path) as arrays:
        return arrays["images"], arrays["labels"]


def load_multispectral_sample(data_directory):
    """Return 270 EuroSAT tiles of 13 bands, and their labels."""
    labels, files = zip(*iter_files(data_directory, "eurosat-bands"), strict=True)
    return np.stack([tifffile.imread(file) for file in files]), np.array(labels)
