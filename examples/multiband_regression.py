"""Can I predict a number from satellite tiles with six 16-bit bands and cloud gaps?

The tiles here are simulated. The target is each tile's fraction of forest, which has the
fields' mean spectrum and differs from them only in texture.
"""

import numpy as np
from scipy.ndimage import gaussian_filter
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import train_test_split

from skconv import RidgeHeadRegressor, recipes

TILE_SIZE = 32
SPECTRUM = np.array([900, 1100, 1000, 3500, 2400, 1600])
NODATA = 0


def make_tiles(n_images):
    rng = np.random.default_rng(0)

    def make_noise(sigma):
        field = gaussian_filter(
            rng.normal(size=(n_images, TILE_SIZE, TILE_SIZE)), sigma, axes=(1, 2)
        )
        return field / field.std()

    forest = make_noise(6) > 0
    brightness = 1 + 0.1 * np.where(forest, make_noise(0.5), make_noise(2))
    tiles = brightness[..., None] * SPECTRUM + rng.normal(0, 20, (*forest.shape, len(SPECTRUM)))
    tiles[make_noise(3) > 1.8] = NODATA
    return tiles.astype(np.uint16), forest.mean(axis=(1, 2))


def main(n_images=1000, n_filters=256):
    X, X_test, y, y_test = train_test_split(*make_tiles(n_images), random_state=0)

    # A tile has no "up", so its features are averaged over all flips and 90-degree rotations.
    model = recipes.random_features(
        n_filters, symmetry="dihedral", head=RidgeHeadRegressor(), nodata=NODATA, random_state=0
    )
    model_score = model.fit(X, y).score(X_test, y_test)

    means, test_means = (np.ma.masked_equal(t, NODATA).mean(axis=(1, 2)).data for t in (X, X_test))
    baseline_score = RidgeCV().fit(means, y).score(test_means, y_test)
    print(f"R squared: {baseline_score:.2f} from band means, {model_score:.2f} from the recipe.")
    return baseline_score, model_score


if __name__ == "__main__":
    main()
