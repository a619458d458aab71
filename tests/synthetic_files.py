"""Small synthetic files, with the names that the walk-throughs and examples read."""

import numpy as np
import rasterio
import shapefile
from PIL import Image
from scipy.io import savemat
from scipy.ndimage import gaussian_filter


def write_landsat(root):
    """Forest and town differ only in texture. The west is missing, and some points lie outside."""
    (directory := root / "pyspatialml/datasets").mkdir(parents=True)
    rng = np.random.default_rng(0)
    height, width = 480, 21  # five blocks of 105 pixels, for five folds
    town = np.indices((height, width))[0] // 12 % 2
    transform = rasterio.Affine(300, 0, 630_000, 0, -300, 228_000)
    profile = {"dtype": "float32", "nodata": -99999, "crs": "EPSG:32119", "transform": transform}
    for band in range(1, 6):
        pixels = rng.normal(100, np.where(town, 20, 4))
        pixels[:, :6] = profile["nodata"]
        path = directory / f"lsat7_2000_{band}0.tif"
        with rasterio.open(path, "w", "GTiff", width, height, 1, **profile) as file:
            file.write(pixels, 1)
    for kind in "points", "polygons":
        (directory / f"landsat96_{kind}.prj").write_text(rasterio.CRS.from_epsg(32119).to_wkt())
    with shapefile.Writer(directory / "landsat96_polygons") as polygons:
        polygons.field("label", "C")
        for top in range(2, 48, 12):
            corners = (8, top), (18, top), (18, top + 4), (8, top + 4)
            polygons.poly([[transform @ corner for corner in corners]])
            polygons.record("developed" if town[top, 0] else "forest")
    with shapefile.Writer(directory / "landsat96_points") as points:
        points.field("id", "N")
        points.field("label", "C")
        for row, column in rng.integers((height, width + 2), size=(150, 2)):
            points.point(*transform @ (column + 0.5, row + 0.5))
            points.record(*((1, "developed") if row // 12 % 2 else (5, "forest")))


def write_membranes(root):
    """Dark lines between bright cells, which are black on white in the labels."""
    directory, rng = root / "unet/data/membrane/train", np.random.default_rng(0)
    for number in (0, 5, 10, 20, 24, 28):
        field = gaussian_filter(rng.normal(size=(64, 64)), 3)
        inside = np.abs(field) > 0.3 * field.std()
        image = rng.normal(80 + 80 * inside, 15)
        for kind, pixels in (("image", image), ("label", 255 * inside)):
            (directory / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(directory / kind / f"{number}.png")


def write_tissue(directory):
    """Write two stains from seven slides, under Kather's names."""
    rng = np.random.default_rng(0)
    for name, stain in ("01_TUMOR", [90, 40, 120]), ("02_STROMA", [190, 80, 130]):
        tiles = directory / "Kather_texture_2016_image_tiles_5000" / name
        tiles.mkdir(parents=True)
        for number in range(22):  # 20 to train on, one from a new slide, and one more
            slide = 7 if number == 0 else 1 + number % 6
            pixels = (rng.integers(40, size=(24, 24, 3)) + stain).astype(np.uint8)
            Image.fromarray(pixels).save(tiles / f"{number}_CRC-Prim-HE-{slide:02}_001.tif")


def write_stl(directory):
    """Write the UFLDL exercise's two files, with a few small images."""
    rng = np.random.default_rng(0)
    for part in "train", "test":
        images, labels = rng.random((16, 16, 3, 12)), np.arange(12)[:, None] % 4 + 1
        savemat(
            directory / f"stl{part.title()}Subset.mat",
            {f"{part}Images": images, f"{part}Labels": labels},
        )
