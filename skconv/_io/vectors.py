"""Read the geometries and one attribute of a vector file, in the pixel coordinates of a scene."""

from pathlib import Path

import numpy as np

from skconv._images.spec import ImageMetadata
from skconv._utils.base import Array
from skconv._utils.errors import InputError, Parameter, import_optional

BATCH_SPLIT_COUNT = 16


def read_features(
    path: Path, layer: str | None, column: str | None, scene: ImageMetadata
) -> tuple[Array, Array, Array]:
    """Return the IDs, the geometries and the values. None selects the only layer or column.

    A geometry has x as the column and y as the row of `scene`, and is None if it is absent.
    """
    pyogrio, shapely = import_optional("pyogrio", "vector"), import_optional("shapely", "vector")
    path = path.resolve(strict=True)
    try:
        layers = [name for name, geometry_type in pyogrio.list_layers(path) if geometry_type]
        layer = _select_name(layer, layers, "layer", path)
        columns = list(pyogrio.read_info(path, layer=layer)["fields"])
        column = _select_name(column, columns, "column", path)
        header, ids, wkb, (values,) = pyogrio.raw.read(
            path, layer=layer, columns=[column], force_2d=True, return_fids=True
        )
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise ValueError(f"Cannot read {path} as a vector file: {error}") from error
    if not header["crs"]:
        raise ValueError(
            f"{path} declares no CRS, so it cannot be aligned with the scene. Assign one, as with "
            "'ogr2ogr -a_srs'. A shapefile stores its CRS in a .prj file."
        )
    geometries = shapely.from_wkb(wkb, on_invalid="fix")
    return ids, _project_to_pixels(geometries, header["crs"], scene, path), values


def _select_name(name: str | None, names: list[str], parameter: str, path: Path) -> str:
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    if not names:
        raise ValueError(f"{path} has no {parameter} from which to read labels.")
    problem = f"several {parameter}s" if name is None else f"no {parameter} {name!r}"
    raise InputError(
        f"{path} has {problem}. Set ",
        Parameter(parameter, ...),
        f" to one of: {', '.join(names)}.",
    )


def _project_to_pixels(geometries: Array, crs: str, scene: ImageMetadata, path: Path) -> Array:
    """Convert `geometries` from (x, y) in `crs` to (column, row) in `scene`."""
    import shapely
    from rasterio.warp import transform

    def project_points(points: Array) -> Array:
        x, y = map(np.asarray, transform(crs, scene.crs, *points.T))
        if not np.isfinite([x, y]).all():
            raise ValueError("Point outside of projection domain")
        # As in `Windows`, rounding assigns a point on the edge of two pixels consistently.
        return np.round(np.column_stack(~scene.transform @ (x, y)), 6)

    # A distant feature may be outside the domain of the scene's projection, which fails its batch.
    projected, errors = geometries.copy(), []
    indices = np.flatnonzero(shapely.get_num_coordinates(geometries))
    batches = [indices]
    while batches:
        batch = batches.pop()
        try:
            projected[batch] = shapely.transform(geometries[batch], project_points)
        except Exception as error:  # the classes of GDAL's errors are private to rasterio
            if len(batch) > 1:
                batches += np.array_split(batch, min(len(batch), BATCH_SPLIT_COUNT))
            else:
                projected[batch] = shapely.Point(-1, -1)  # outside the scene
                errors.append(str(error))
    if errors and len(errors) == len(indices):
        raise ValueError(
            f"Cannot reproject {path} from {crs} to the scene's CRS: {errors[0]}. Check that it "
            "declares the CRS of its coordinates; GeoJSON defaults to longitude and latitude."
        )
    return projected
