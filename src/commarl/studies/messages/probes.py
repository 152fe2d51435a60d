"""Linear probes from a sender's message to its observed entities and its action, scored on held-out episodes.

Shapes: P messages, W message dimensions, D probe inputs, E entities, F features, Y probe targets.
"""

from typing import NamedTuple

import numpy as np

from commarl.studies.messages.feature_names import EntityNames
from commarl.studies.messages.impairments import Row
from commarl.studies.statistics import Float64Array
from commarl.utils.arrays import BoolArray, FloatArray, IntArray

HELD_OUT_PERIOD = 4  # every fourth episode is held out
RIDGE_PENALTY = 1e-3  # relative to an input's variance
MAX_CATEGORY_COUNT = 32
MIN_STANDARD_DEVIATION = 1e-6  # below this, a column is constant


class MessageRecords(NamedTuple):
    """One row per living sender and sampled step. The field names are the keys of the stored arrays."""

    episode: IntArray
    step: IntArray
    sender: IntArray
    message: FloatArray  # [P,W]
    entities: FloatArray  # [P,E,F] as the sender observed them
    action: IntArray


def score_probes(records: MessageRecords, names: EntityNames) -> list[Row]:
    """Return a row for the action, then one per feature that varies. There are none without held-out episodes."""
    held_out_mask = records.episode % HELD_OUT_PERIOD == HELD_OUT_PERIOD - 1
    if held_out_mask.all() or not held_out_mask.any():
        return []
    inputs = _build_inputs(records.message, ~held_out_mask)
    training_inputs = inputs[~held_out_mask]
    held_out_inputs = inputs[held_out_mask]
    covariance = training_inputs.T @ training_inputs / len(training_inputs) + RIDGE_PENALTY * np.eye(inputs.shape[1])

    training_actions = records.action[~held_out_mask]
    held_out_actions = records.action[held_out_mask]
    predicted_actions = _predict_classes(training_inputs, training_actions, covariance, held_out_inputs)
    accuracy = float((predicted_actions == held_out_actions).mean())
    majority_accuracy = float((np.bincount(training_actions).argmax() == held_out_actions).mean())
    rows: list[Row] = [{"target": "action", "metric": "accuracy", "score": accuracy, "baseline": majority_accuracy}]

    target_names, targets = _build_targets(records.entities, names)
    varying_mask = _find_varying_columns(targets[~held_out_mask]) & _find_varying_columns(targets[held_out_mask])
    training_targets = targets[~held_out_mask][:, varying_mask].astype(float)
    held_out_targets = targets[held_out_mask][:, varying_mask].astype(float)
    # The training inputs have mean 0, so the intercept is the targets' mean.
    weights = np.linalg.solve(covariance, training_inputs.T @ training_targets / len(training_inputs))
    errors = held_out_inputs @ weights + training_targets.mean(0) - held_out_targets
    r_squared = 1 - np.square(errors).mean(0) / held_out_targets.var(0)
    for index, score in zip(np.flatnonzero(varying_mask), r_squared.tolist(), strict=True):
        rows.append({"target": target_names[index], "metric": "r_squared", "score": score, "baseline": 0.0})
    counts = {"training_messages": len(training_inputs), "held_out_messages": len(held_out_inputs)}
    return [row | counts for row in rows]


def _find_varying_columns(values: FloatArray | Float64Array) -> BoolArray:
    varying_mask: BoolArray = values.std(0, dtype=float) > MIN_STANDARD_DEVIATION
    return varying_mask


def _build_inputs(messages: FloatArray, training_mask: BoolArray) -> Float64Array:
    """Return standardized inputs [P,D]: the messages, and a one-hot of each dimension that holds a few integers.

    Such a dimension is a symbol or an index, whose meaning is not linear in its value.
    """
    columns = [messages.astype(float)]
    training_messages = messages[training_mask]
    for dimension in np.flatnonzero((training_messages == training_messages.round()).all(0)):
        categories = np.unique(training_messages[:, dimension])
        if 2 < len(categories) <= MAX_CATEGORY_COUNT:
            columns.append((messages[:, dimension, None] == categories).astype(float))
    inputs = np.concatenate(columns, axis=1)
    inputs = inputs[:, _find_varying_columns(inputs[training_mask])]
    training_inputs = inputs[training_mask]
    standardized_inputs: Float64Array = (inputs - training_inputs.mean(0)) / training_inputs.std(0)
    return standardized_inputs


def _build_targets(entities: FloatArray, names: EntityNames) -> tuple[list[str], FloatArray]:
    """Return the names and values [P,Y] of each row's features, and of their mean over each group of several rows.

    A message that is invariant to the order of the entities can describe only the means.
    """
    rows = dict(zip(names.rows, entities.swapaxes(0, 1), strict=True))
    row_groups = np.array(names.row_groups)
    for group in dict.fromkeys(names.row_groups):
        if names.row_groups.count(group) > 1:
            rows[f"{group}_mean"] = entities[:, row_groups == group].mean(1)
    target_names = [f"{row}.{feature}" for row in rows for feature in names.features]
    return target_names, np.concatenate(list(rows.values()), axis=1)


def _predict_classes(
    training_inputs: Float64Array, labels: IntArray, covariance: Float64Array, inputs: Float64Array
) -> IntArray:
    """Classify `inputs` by linear discriminant analysis. `covariance` [D,D] is that of `training_inputs`."""
    classes, class_sizes = np.unique(labels, return_counts=True)
    priors = class_sizes / len(labels)
    class_means = (labels == classes[:, None]) @ training_inputs / class_sizes[:, None]  # [classes,D]
    within_class_covariance = covariance - class_means.T @ (priors[:, None] * class_means)
    weights = np.linalg.solve(within_class_covariance, class_means.T)
    logits = inputs @ weights - 0.5 * (class_means.T * weights).sum(0) + np.log(priors)
    predictions: IntArray = classes[logits.argmax(1)]
    return predictions
