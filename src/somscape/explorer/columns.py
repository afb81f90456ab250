"""Describing one column, and changing how it enters the map."""

from dataclasses import replace

import numpy as np

from somscape._base.errors import InputError
from somscape.estimators.preprocessor import Preprocessor
from somscape.explorer.axes import Axis, compute_histogram
from somscape.explorer.edit_state import EditState, describe_space
from somscape.explorer.feature_cache import FeatureCache
from somscape.explorer.settings import Json
from somscape.preprocessing.column_transformer import ColumnTransformer
from somscape.preprocessing.transforms import Transform

_N_BINS = 80


def describe_column(features: FeatureCache, name: str) -> Json:
    axis = Axis.from_column(features, name, with_tails=True)
    positions = axis.to_positions(features.data.get_preview([name])[:, 0])
    return {
        "name": name,
        "label": features.get_title(name),
        "used": name in features.names,
        "exclusion_reason": features.preprocessor.left_out_.get(features.get_fitted_name(name)),
        "transform": axis.transform.kind,
        "parameters": axis.transform.parameters,
        "weight": features.get_weight(name),
        "histogram": compute_histogram(positions, _N_BINS),
        "ticks": axis.compute_labels(),
    }


def change_column(
    edit: EditState, name: str, transform: Transform | None, weight: float | None, used: bool | None
) -> EditState:
    """Change the settings of column `name` that are not None."""
    features, origin = edit.features, (edit.origin or edit).features.preprocessor
    fitted, name = features.preprocessor, features.get_fitted_name(name)
    columns = [column for column in fitted.columns_ if column != name or used is not False]
    columns += [name] * bool(used and name not in columns)
    if not columns:
        raise InputError("The map needs at least one column.")
    order = {column: index for index, column in enumerate(origin.columns_)}
    preprocessor = fitted._clone_with(
        columns=sorted(columns, key=lambda column: order.get(column, len(order))),
        transformation={name: transform.to_string()} if transform else None,
        weights={name: weight} if weight else None,
    ).fit(features.select_fitted_rows())
    _inherit_scaling(preprocessor, origin)
    return edit.with_parameters(edit.n_clusters, preprocessor)


def _inherit_scaling(preprocessor: Preprocessor, origin: Preprocessor) -> None:
    """Give columns with unchanged settings the centers and scales that they have in `origin`.

    A refit estimates those again from other rows. They are kept only if they differ by more than
    sampling does, which means that the changed columns called for another kind of scaling.
    """
    settings, old_settings = describe_space(preprocessor), describe_space(origin)
    names = [name for name in settings if settings[name] == old_settings.get(name)]
    indices, old_indices = ([p.columns_.index(n) for n in names] for p in (preprocessor, origin))
    new, old = preprocessor._columns.transformer, origin._columns.transformer
    if settings == old_settings or np.allclose(
        new.scales[indices], old.scales[old_indices], 0.5, 0
    ):
        centers, scales = new.centres.copy(), new.scales.copy()
        centers[indices], scales[indices] = old.centres[old_indices], old.scales[old_indices]
        transformer = ColumnTransformer(new.names, new.transforms, centers, scales)
        encoder = preprocessor._columns.encoder
        if settings == old_settings:
            encoder = origin._columns.encoder
        elif encoder.donors is not None:
            donors = (encoder.donors * new.scales + new.centres - centers) / scales
            encoder = replace(encoder, donors=donors.astype(np.float32))
        columns = replace(preprocessor._columns, transformer=transformer, encoder=encoder)
        preprocessor._set_columns(columns, origin._get_read_options())
