"""Write the GeoTIFFs on which the stored models of files were fitted."""

import numpy as np
import rasterio

TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 6_650_000)
BAND_NAMES = "B02", "B03"


def write_geotiff(path, image, band_names=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, band_count = image.shape
    profile = {"dtype": image.dtype, "crs": "EPSG:32633", "transform": TRANSFORM, **options}
    with rasterio.open(path, "w", "GTiff", width, height, band_count, **profile) as dataset:
        dataset.write(np.moveaxis(image, 2, 0))
        if band_names:
            dataset.descriptions = band_names
            dataset.scales, dataset.offsets = [1e-4] * band_count, [-0.1] * band_count


def write_training_files(directory, images):
    """Write two-band uint8 `images` as tiles, as band files and as masks, in two classes."""
    for index, image in enumerate(images):
        counts, name = 1000 + 16 * image.astype(np.uint16), f"class_{index % 2}/{index}"
        counts[:2, :3] = 0
        write_geotiff(directory / f"tiles/{name}.tif", counts, BAND_NAMES, nodata=0)
        for band, band_name in enumerate(BAND_NAMES):
            write_geotiff(directory / f"bands/{name}_{band_name}.tif", counts[..., [band]] + 1)
        mask = 1 + (image[..., :1] > np.median(image)).astype(np.uint8)
        write_geotiff(directory / f"masks/{name}.tif", mask)
