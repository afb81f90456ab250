import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

import somscape
from somscape import Atlas, InputError

CENTERS = np.eye(5) * 15
X, GROUPS = make_blobs(60_000, centers=CENTERS, random_state=0)


def saved(atlas):
    buffer = io.BytesIO()
    atlas.save(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("method", ["kmeans", "som"])
@pytest.mark.parametrize("fit_first", [False, True])
def test_batches_reads_and_saves_change_no_bit(method, fit_first):
    def start():
        atlas = Atlas(64, method=method)
        return atlas.fit(X[-2000:]) if fit_first else atlas

    pieces = start()
    for batch in np.split(X[:45_000], [*range(1, 100), 4500, 4501, 20_000]):
        pieces.partial_fit(batch)
        if len(batch) == 4401:
            pieces = somscape.load(io.BytesIO(saved(pieces)))
        elif len(batch) > 10_000:
            pieces.predict(X[:1])
            pieces = pickle.loads(pickle.dumps(pieces))
    assert saved(pieces) == saved(start().partial_fit(X[:45_000]))


def test_rows_sorted_by_group():
    atlas = Atlas(128)
    for batch in np.array_split(X[:40_000][np.argsort(GROUPS[:40_000])], 40):
        atlas.partial_fit(batch)
    assert adjusted_rand_score(GROUPS, atlas.recut(5).predict(X)) == 1
    assert 0.004 < (atlas.novelty(X[40_000:]) > 1).mean() < 0.02


def test_a_new_group_after_fit_gets_a_cluster_and_the_old_keep_their_names_and_places():
    old, new = X[GROUPS < 4][:8000], X[GROUPS == 4]
    fitted = Atlas(128, 4).fit(old)
    atlas = fitted.label({int(fitted.predict(CENTERS[:1])[0]): "first"})
    assert (atlas.novelty(new) > 1).all()

    atlas.partial_fit(new[:8000])

    assert (atlas.novelty(new[8000:]) > 1).mean() < 0.05
    assert adjusted_rand_score(GROUPS, atlas.recut(5).predict(X)) == 1
    assert_array_equal(atlas.annotate(old)["population"] == "first", GROUPS[GROUPS < 4][:8000] == 0)
    assert np.corrcoef(atlas.transform(old).ravel(), fitted.transform(old).ravel())[0, 1] > 0.8
    assert_array_equal(fitted.predict(old), fitted.labels_)


def test_usable_after_one_row():
    assert_array_equal(Atlas().partial_fit(X[:1]).predict(X[:3]), [0, 0, 0])


def test_a_table_needs_a_first_batch_to_scale_by():
    frame = pd.DataFrame(X[:200], columns=list("abcde"))
    with pytest.raises(InputError, match="first batch"):
        Atlas().partial_fit(frame[:3])
    atlas = Atlas(20).partial_fit(frame)
    before = saved(atlas)
    assert saved(atlas.partial_fit(frame[:3] * np.nan)) == before
    with pytest.raises(InputError, match="NaN at row 0"):
        atlas.partial_fit(X[:3] * np.nan)
    assert saved(atlas) == before
