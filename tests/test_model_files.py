"""`load` accepts searches and library parts without `trusted`, and limits the unpacked size."""

import io
import json
import struct
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import skops.io
from sklearn.calibration import CalibratedClassifierCV
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV, HalvingRandomSearchCV, RandomizedSearchCV
from sklearn.pipeline import make_pipeline

import skconv
from skconv._utils import skops_archive

X, y = np.random.default_rng(0).random((40, 3)), np.arange(40) % 2
SIZE_LIMIT = 1_000_000


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(skops_archive, "MIN_SIZE_LIMIT", SIZE_LIMIT)
    return tmp_path / "model.skops"


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def assert_rejected_before_unpacking(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=rf"model\.skops: .*{message}"):
            skconv.load(path)
        assert tracemalloc.get_traced_memory()[1] < SIZE_LIMIT
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "distribution",
    [
        scipy.stats.randint(1, 30),
        scipy.stats.loguniform(1e-3, 10),
        scipy.stats.uniform(loc=1, scale=4),
        scipy.stats.poisson(3, loc=1),
        scipy.stats.expon,
        scipy.stats.rv_discrete(values=([1, 5, 9], [0.2, 0.3, 0.5])),
    ],
)
@pytest.mark.parametrize("search_class", [RandomizedSearchCV, HalvingRandomSearchCV])
def test_a_loaded_search_samples_the_same_candidates(search_class, distribution, path):
    count = {"n_iter" if search_class is RandomizedSearchCV else "n_candidates": 3}
    search = search_class(Ridge(), [{"alpha": distribution}], cv=2, random_state=0, **count)
    skconv.save(make_pipeline(FrozenEstimator(search.fit(X, y))), path)
    assert search.param_distributions[0]["alpha"] is distribution
    assert b"_parse_arg_template" not in path.read_bytes()  # source code that SciPy would execute
    loaded = skconv.load(path)[0].estimator
    np.testing.assert_array_equal(loaded.predict(X), search.predict(X))
    assert loaded.fit(X, y).cv_results_["params"] == search.cv_results_["params"]


def test_a_stored_distribution_cannot_name_another_function(path):
    skconv.save(RandomizedSearchCV(Ridge(), {"alpha": scipy.stats.randint(1, 3)}), path)
    members = read_members(path)
    members["schema.json"] = members["schema.json"].replace(b"randint", b"rv_continuous")
    write_members(path, members)
    with pytest.raises(ValueError, match="no distribution named 'rv_continuous'"):
        skconv.load(path)


def test_the_state_of_a_distribution_is_not_trusted(path):
    skops.io.dump(scipy.stats.uniform(), path)
    with pytest.raises(ValueError, match="uniform_gen"):
        skconv.load(path)


@pytest.mark.parametrize(
    "model",
    [
        GridSearchCV(RidgeClassifier(), {"alpha": [1]}, scoring=["f1", "roc_auc"], refit="f1"),
        GridSearchCV(Ridge(), {"alpha": [1]}, scoring="neg_root_mean_squared_error"),
        make_pipeline(SelectKBest(k=2), CalibratedClassifierCV(RidgeClassifier())),
    ],
)
def test_scorers_selectors_and_calibrators_are_trusted(model, path):
    skconv.save(model.fit(X, y), path)
    assert skconv.load(path).score(X, y) == model.score(X, y)


def test_load_does_not_replace_the_warning_filters(path, monkeypatch):
    skconv.save(Ridge(), path)
    filters, load = warnings.filters, skops.io.load

    def load_with_check(*args, **kwargs):
        assert warnings.filters is filters
        return load(*args, **kwargs)

    monkeypatch.setattr(skops.io, "load", load_with_check)
    assert isinstance(skconv.load(path), Ridge)


def test_a_saved_file_loads_at_any_size_and_with_shared_arrays(path):
    skconv.save([np.zeros(SIZE_LIMIT // 4)] * 50, path)
    assert len(skconv.load(path)) == 50


def test_a_compressed_file_loads_only_within_the_limit(path):
    skops.io.dump(np.zeros(1000), path, compression=zipfile.ZIP_DEFLATED)
    assert skconv.load(path).shape == (1000,)
    skops.io.dump(np.zeros(SIZE_LIMIT), path, compression=zipfile.ZIP_DEFLATED)
    assert_rejected_before_unpacking(path, "unpacks to 8,00.* limit is 1,000,000")


def test_the_limit_includes_the_archive_of_a_sparse_matrix(path):
    indices = np.zeros(SIZE_LIMIT, int)
    skops.io.dump(scipy.sparse.coo_array((indices + 1, (indices, indices))), path)
    assert_rejected_before_unpacking(path, "unpacks to")


@pytest.mark.parametrize("node_ids", [range(1, 101), [None] * 100])
def test_the_limit_counts_each_read_of_a_member(node_ids, path):
    skconv.save([np.zeros(10_000)], path)
    members = read_members(path)
    schema = json.loads(members["schema.json"])
    schema["content"] = [{**schema["content"][0], "__id__": node_id} for node_id in node_ids]
    write_members(path, {**members, "schema.json": json.dumps(schema)})
    assert_rejected_before_unpacking(path, "unpacks to")


def test_an_array_header_cannot_declare_more_than_its_member_holds(path):
    skconv.save(np.zeros(3), path)
    members, header = read_members(path), io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": (SIZE_LIMIT,)}
    np.lib.format.write_array_header_1_0(header, fields)
    write_members(path, {**members, min(members): header.getvalue()})
    assert_rejected_before_unpacking(path, "damaged")


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_member_cannot_be_larger_than_it_declares(compression, path):
    write_members(path, {"schema.json": b" " * 4 * SIZE_LIMIT}, compression)
    size_field = struct.pack("<I", 4 * SIZE_LIMIT)
    path.write_bytes(path.read_bytes().replace(size_field, struct.pack("<I", 10)))
    assert_rejected_before_unpacking(path, "damaged")
