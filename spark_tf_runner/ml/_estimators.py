"""The estimators, which check their input on the driver and then make one run."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, TypeVar

from pyspark.ml import Estimator
from pyspark.sql import functions

from spark_tf_runner._worker import stage_fit
from spark_tf_runner.errors import ConfigError
from spark_tf_runner.ml import _label_sets
from spark_tf_runner.ml._models import KerasClassifierModel, KerasModel, KerasRegressorModel
from spark_tf_runner.ml._params import ClassifierParams, KerasParams, keywords_of
from spark_tf_runner.ml._saving import Savable
from spark_tf_runner.runner import MirroredStrategyRunner

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_Model = TypeVar("_Model", bound=KerasModel)
_LOGGED = ("featuresCol", "labelCol", "weightCol", "epochs", "batchSize", "shuffle", "seed", "pad")


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


class _KerasEstimator(Estimator[_Model], Savable, KerasParams):
    _model_class: type[_Model]

    def __init__(self, **params: object) -> None:
        super().__init__()
        self.setParams(**params)

    def _keyword_values(self) -> dict[str, object]:
        if (build := self._get("buildFn")) is None:
            raise ConfigError("buildFn is not set. Give a function that returns a compiled model.")
        names = keywords_of(build)
        if missing := [
            each for each in names if each in self._keywords and not self.isDefined(each)
        ]:
            raise ConfigError(f"buildFn needs {missing[0]}, which has no default. Set that Param.")
        return {name: self._get(name) for name in names if self.isDefined(name)}

    def _runner(self) -> MirroredStrategyRunner:
        options: dict[str, Any] = self._get("runnerOptions") or {}
        known = set(inspect.signature(MirroredStrategyRunner).parameters)
        known -= {"num_slots", "use_custom_strategy"}
        if unknown := sorted(set(options) - known):
            raise ConfigError(
                f"runnerOptions cannot have {unknown[0]!r}. It takes {', '.join(sorted(known))}."
            )
        return MirroredStrategyRunner(self._get("numSlots"), **options)

    def _used_columns(self, dataset: DataFrame) -> list[str]:
        """Check the columns that the Params name, and return those that must go to the workers."""
        import pyarrow as pa

        from spark_tf_runner._data.conversion import columns, features, nulls
        from spark_tf_runner._data.transfer import spark_types

        schema = pa.schema(list(spark_types.arrow_type(dataset.schema)))
        index, given = columns.ColumnIndex(schema, "The DataFrame"), self._feature_options()
        fill = nulls.by_path(index, given["fill"], all_known=True)
        options = features.Options(given["map_row"], given["pad"], given["sparse"], fill)
        used = {path[0] for path in fill}
        for name in ("featuresCol", "labelCol", "weightCol", "validationIndicatorCol"):
            if not (wanted := self._get(name)) and name not in ("featuresCol", "labelCol"):
                continue
            try:
                tensors = features.tensors_of(features.select(index, wanted, options))
            except ConfigError as error:
                raise ConfigError(f"{name}: {error}") from None
            parts = [part for each in tensors for part in each.parts]
            path, kind = parts[0].path, parts[0].type
            is_list = path[1:] == (columns.ITEMS,) or (len(path) == 1 and columns.is_vector(kind))
            if name == "labelCol" and len(parts) == 1 and is_list:
                path, kind = path[:1], pa.float64() if len(path) == 1 else kind
            self._check_kind(name, kind, len(parts) == 1 and len(path) == 1)
            used.update(part.path[0] for part in parts if name != "validationIndicatorCol")
        return [dataset.columns[at] for at in sorted(used)]

    def _check_kind(self, name: str, kind: object, is_plain: bool) -> None:
        import pyarrow as pa

        is_flag = pa.types.is_boolean(kind)
        tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        is_number = is_flag or any(test(kind) for test in tests)
        problem = None
        if name == "validationIndicatorCol" and not (is_flag and is_plain):
            problem = "true or false. Compare or cast it"
        elif name == "weightCol" and not (is_number and is_plain):
            problem = "one number a row"
        elif (
            name == "labelCol"
            and isinstance(self, ClassifierParams)
            and not (is_number and is_plain)
        ):
            problem = "the number of a class, as a StringIndexer gives it, or an array of numbers"
        elif name == "labelCol" and pa.types.is_string(kind):
            problem = "numbers. Cast it"
        if problem is not None:
            raise ConfigError(f"{name} is {self._get(name)!r}, which must hold {problem}.")

    def _fit(self, dataset: DataFrame) -> _Model:
        keywords, runner = self._keyword_values(), self._runner()
        used = [functions.col(_quoted(name)) for name in self._used_columns(dataset)]
        self._check_output_columns(dataset.columns)
        model = self._model_class()._resetUid(self.uid)._set(buildFn=self._get("buildFn"))
        label, label_form = self._get("labelCol"), ""
        if isinstance(self, ClassifierParams):
            column = functions.col(_quoted(label) if label in dataset.columns else label)
            if several := _label_sets.as_flags(dataset, column, label):
                # The column itself may be a feature too, so its flags get another name.
                label, label_form = f"flags of {label}".replace(".", " "), several[1]
                used.append(several[0].alias(label))
        frames = {"rows": dataset.select(used)}
        if indicator := self._get("validationIndicatorCol"):
            name = indicator if indicator not in dataset.columns else _quoted(indicator)
            is_held_out = functions.col(name).eqNullSafe(True)
            frames["rows"] = dataset.where(~is_held_out).select(used)
            frames["validation"] = dataset.where(is_held_out).select(used)
        reading = {
            **self._feature_options(),
            "label": label,
            "sample_weight": self._get("weightCol") or None,
            "batch_size": self._get("batchSize"),
            "shuffle": self._get("shuffle"),
            "seed": self._get("seed") % (1 << 32),
        }
        runner._logged_params = {
            **keywords,
            **{x: self._get(x) for x in _LOGGED if self.isDefined(x)},
        }
        keras_model, history, output = runner.run(
            stage_fit.train,
            build=self._get("buildFn"),
            keywords=keywords,
            reading=reading,
            fitting={"epochs": self._get("epochs"), "callbacks": self._get("callbacks")},
            classifies=isinstance(self, ClassifierParams),
            label_form=label_form,
            **frames,
        )
        model.keras_model, model.history, model._output = keras_model, history, output
        return self._copyValues(model)


class KerasClassifier(_KerasEstimator[KerasClassifierModel], ClassifierParams):
    """Trains the model of `buildFn` on labels from 0 on. It ends in a sigmoid, a softmax or logits.

    If the label column holds arrays or vectors, a row may have several labels. The constructor
    takes any Params by name, also the keywords of `buildFn`.
    """

    _model_class = KerasClassifierModel


class KerasRegressor(_KerasEstimator[KerasRegressorModel]):
    """Trains the model of `buildFn` to predict a number, or an array of them.

    The constructor takes any Params by name, also the keywords of `buildFn`.
    """

    _model_class = KerasRegressorModel
