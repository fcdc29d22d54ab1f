import numpy as np

from t2r import predictors
from t2r.predictors import ExportedSavedModelPredictor
from tests.fixtures.models import write_tf1_export
from tests.fixtures.shared_data import SHARED, needs_shared


def test_load_runs_tensor2robot_export(tmp_path):
    spec = 'key_value { key: "arm/q" value { shape: 3 dtype: 1 } }'
    unused_spec = 'key_value { key: "debug" value { dtype: 9 is_optional: true } }'
    assets = f"feature_spec {{ {spec} {unused_spec} }} global_step: 70"
    write_tf1_export(tmp_path / "1589", "arm/q", assets)
    predictor = predictors.load(tmp_path)
    assert predictor.predict({"arm": {"q": [1, 1, 1]}})["logit"] == [6]
    assert predictor.global_step == 70


@needs_shared
def test_predictor_reads_assets_written_by_tensor2robot(tmp_path):
    write_tf1_export(tmp_path / "1", "x", (SHARED / "data/t2r_assets_sample.pbtxt").read_text())
    predictor = ExportedSavedModelPredictor(tmp_path)
    assert predictor.get_feature_specification()["x"]["name"] == "measured_position"
    assert predictor.predict({"x": np.eye(3)})["logit"].tolist() == [[1], [2], [3]]
