"""The small runs whose stored state the fixtures hold.

The fixtures were trained from these definitions, so an existing run must keep its meaning. Paths
are relative to the directory that holds the extracted fixtures.
"""

import dataclasses
import functools
import json
from pathlib import Path

import keras
import tensorflow as tf

from t2r import layers, reference
from t2r.data import (
    AbstractInputGenerator,
    BucketedInputGenerator,
    DefaultRecordInputGenerator,
    EpisodeInputGenerator,
    FunctionTaskInputGenerator,
    ReplayInputGenerator,
)
from t2r.models import (
    AbstractT2RModel,
    BehaviorCloningModel,
    BuiltModel,
    ClassificationModel,
    CTCModel,
    MAMLModel,
    RegressionModel,
    pcgrad,
)
from t2r.preprocessors import Discretize, ImagePreprocessor, Normalize, Tokenizer
from t2r.preprocessors.image_steps import RandomBrightness, RandomCrop
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model

STORED_STEP, RESUMED_STEP = 4, 7
BATCH_SIZE = 8
RECORD_SPECS = {
    "state": Spec((3,)),
    "force": Spec((2,)),
    "target": Spec((2,)),
    "label": Spec((), tf.int64),
    "image": Spec((12, 12, 3), tf.uint8, data_format="png"),
    "photo": Spec((8, 8, 3), tf.uint8, data_format="jpeg"),
    "time": Spec((1,), tf.float64, data_format="raw"),
    "name": Spec((), tf.string),
    "touch": Spec((2,), is_optional=True),
    "contacts": Spec((3,), tf.int32, varlen_default_value=-1),
}
SEQUENCE_SPECS = {
    "speed": Spec((2,), is_sequence=True),
    "position": Spec((2,), is_sequence=True),
    "symbols": Spec((None,), tf.int64),
}
SmallMLP = functools.partial(layers.ResidualMLP, width=6, blocks=1, dropout=0.1)


@dataclasses.dataclass
class RunDefinition:
    model: AbstractT2RModel
    generator: AbstractInputGenerator
    options: dict = dataclasses.field(default_factory=dict)


class Gain(tf.Module):
    def __init__(self):
        self.scale = tf.Variable([1.0, 2.0])


class CustomModel(AbstractT2RModel):
    """Holds variables in a list, a dict and a tf.Module, and has two named losses."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embedding = keras.layers.Embedding(8, 2)
        self.trunk = [keras.layers.Dense(5, "tanh"), keras.layers.Dense(5, "tanh")]
        self.heads = {"target": keras.layers.Dense(2)}
        self.gain = Gain()

    def get_feature_specification(self, mode):
        return {"state": Spec((3,)), "force": Spec((2,), tf.int32)}

    def get_label_specification(self, mode):
        return {"target": Spec((2,))}

    def inference_network_fn(self, features, labels, mode):
        embedded = tf.reshape(self.embedding(features["force"]), [-1, 4])
        hidden = tf.concat([features["state"], embedded], 1)
        for layer in self.trunk:
            hidden = layer(hidden)
        return {"target": self.heads["target"](hidden) * self.gain.scale}

    def model_train_fn(self, features, labels, inference_outputs, mode):
        errors = tf.square(inference_outputs["target"] - labels["target"])
        return {"first": errors[:, 0], "second": errors[:, 1]}


def create_optimizer():
    return keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.02, 20))


def create_record_generator(**options):
    return DefaultRecordInputGenerator("records/train", BATCH_SIZE, **options)


def define_regression():
    network = keras.Sequential(
        [
            keras.layers.Dense(6, name="input"),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(2),
        ]
    )
    model = RegressionModel(
        network,
        {"state": Spec((3,))},
        {"target": Spec((2,))},
        preprocessor_cls=functools.partial(Normalize, method="quantile", labels=True),
        create_optimizer_fn=create_optimizer,
        weight_average_decay=0.9,
    )
    return RunDefinition(model, create_record_generator(eval_fraction=0.2))


def define_bfloat16_regression():
    return dataclasses.replace(define_regression(), options={"precision": "bfloat16"})


def define_custom():
    discretize = functools.partial(Discretize, keys=["force"], bins=8, method="quantile")
    model = CustomModel(
        preprocessor_cls=[discretize, Normalize],
        create_optimizer_fn=lambda: keras.optimizers.SGD(0.02, momentum=0.9),
        combine_gradients_fn=pcgrad,
    )
    return RunDefinition(model, create_record_generator(memory_budget_bytes=0))


def define_classification():
    network = keras.Sequential(
        [
            keras.layers.Conv2D(3, 3, use_bias=False),
            keras.layers.BatchNormalization(),
            keras.layers.Flatten(),
            keras.layers.Dense(3),
        ]
    )
    model = ClassificationModel(
        network,
        {"image": Spec((8, 8, 3), data_format="png")},
        {"label": Spec((), tf.int64)},
        preprocessor_cls=functools.partial(
            ImagePreprocessor,
            source_size=(12, 12),
            steps=[RandomCrop((8, 8)), RandomBrightness(0.2)],
        ),
        create_optimizer_fn=create_optimizer,
    )
    return RunDefinition(model, create_record_generator())


def define_cloning(observation_keys=("state",), **options):
    options = {"encoder_cls": SmallMLP, "history": 2, "horizon": 3, "execute_steps": 2} | options
    model = BehaviorCloningModel(
        "episodes.npz", observation_keys, create_optimizer_fn=create_optimizer, **options
    )
    generator = EpisodeInputGenerator("episodes.npz", BATCH_SIZE, eval_fraction=0.3)
    return RunDefinition(model, generator)


def define_regression_head():
    tower = functools.partial(layers.SpatialSoftmaxTower, channels=3, strides=(2, 1))
    return define_cloning(["state", "image"], image_encoder_cls=tower, relative_to="state[:2]")


def define_mixture_head():
    return define_cloning(head_cls=functools.partial(layers.GaussianMixtureHead, components=2))


def define_discrete_head():
    return define_cloning(
        head_cls=functools.partial(layers.DiscreteHead, bins=8),
        language_key="task",
        tokenizer=Tokenizer("words", ["push", "pull", "left"]),
        max_tokens=6,
    )


def define_flow_head():
    return define_cloning(
        head_cls=functools.partial(layers.FlowMatchingHead, network_cls=SmallMLP, steps=2),
        encoder_cls=None,
        relative_to="state[:2]",
        heading="state[2]",
        positions=["state[:2]", (1, 1)],
        angles=["state[2]"],
        weight_average_decay=0.9,
    )


def define_critic():
    model = reference.ReachCritic(
        8,
        cem=layers.CrossEntropyMethod(8, 2, 2),
        weighted=True,
        create_optimizer_fn=create_optimizer,
    )
    return RunDefinition(model, ReplayInputGenerator("replay", BATCH_SIZE, priority_exponent=0.6))


def sample_lines(rng, tasks, examples):
    x = rng.uniform(-1, 1, (tasks, examples, 1))
    return {"x": x}, {"y": 2 * x + rng.uniform(-1, 1, (tasks, 1, 1))}


def define_maml():
    base_model = reference.SinusoidModel(4, create_optimizer_fn=create_optimizer)
    model = MAMLModel(base_model, num_condition_samples=3, learn_inner_rates=True)
    return RunDefinition(model, FunctionTaskInputGenerator(sample_lines, 4, 8))


def define_attention():
    encoder = layers.CausalAttentionEncoder(width=4, blocks=1, heads=2, kernel_size=2)
    model = RegressionModel(
        keras.Sequential([encoder, keras.layers.Dense(2)]),
        {"speed": SEQUENCE_SPECS["speed"]},
        {"position": SEQUENCE_SPECS["position"]},
        create_optimizer_fn=create_optimizer,
    )
    records = DefaultRecordInputGenerator("sequences/train", BATCH_SIZE)
    return RunDefinition(model, BucketedInputGenerator(records, [10], 80))


def define_ctc():
    model = CTCModel(
        layers.RecurrentEncoder(width=4),
        {"speed": SEQUENCE_SPECS["speed"]},
        {"symbols": SEQUENCE_SPECS["symbols"]},
        classes=3,
        create_optimizer_fn=create_optimizer,
    )
    return RunDefinition(model, DefaultRecordInputGenerator("sequences/train", BATCH_SIZE))


RUNS = {
    "regression": define_regression,
    "bfloat16_regression": define_bfloat16_regression,
    "custom": define_custom,
    "classification": define_classification,
    "regression_head": define_regression_head,
    "mixture_head": define_mixture_head,
    "discrete_head": define_discrete_head,
    "flow_head": define_flow_head,
    "critic": define_critic,
    "maml": define_maml,
    "attention": define_attention,
    "ctc": define_ctc,
}


def create_resnet_model(**options):
    specs = {"image": Spec((64, 64, 3), tf.uint8), "task": Spec((), tf.string), "action": Spec(2)}
    encoder = functools.partial(layers.FilmResNet, width=2, **options)
    return BehaviorCloningModel(specs, ["image"], language_key="task", image_encoder_cls=encoder)


# Their runs would exceed the fixtures' size limit, so only their checkpoint keys are recorded.
LARGE_MODELS = {
    "pose": reference.PoseRegressionModel,
    "grasping": functools.partial(reference.GraspingCritic, 240),
    "digit_strings": lambda: reference.DigitStringModel(layers.RecurrentEncoder(4, cell="lstm")),
    "resnet18": create_resnet_model,
    "resnet50": functools.partial(
        create_resnet_model, depth=50, norm="group", pooling="spatial_softmax"
    ),
}


def get_variable_shapes(model):
    return {key: list(variable.shape) for key, variable in BuiltModel(model).variables.items()}


def train_run(name, max_train_steps, export):
    """Trains or resumes `runs/<name>`, and returns each step's loss and the last evaluation."""
    run, model_dir = RUNS[name](), Path("runs", name)
    result = train_eval_model(
        run.model,
        run.generator,
        RUNS[name]().generator,
        max_train_steps,
        model_dir=model_dir,
        log_every_steps=1,
        export=export,
        **run.options,
    )
    rows = map(json.loads, (model_dir / "metrics.jsonl").read_text().splitlines())
    return {
        "train_losses": [row["loss"] for row in rows if row["mode"] == "train"],
        "eval_loss": result["eval"]["eval"]["loss"],
        "eval_examples": result["eval"]["eval"]["examples"],
    }


def create_fitted_preprocessors(dimension_count):
    """Returns the preprocessors of the feature `x` that the statistics files serve, by name."""
    floats, integers = Spec(dimension_count, tf.float64), Spec(dimension_count, tf.int32)
    return {
        "mean_std": Normalize(lambda _: {"x": floats}),
        "quantile": Normalize(lambda _: {"x": floats}, method="quantile"),
        "quartile": Normalize(lambda _: {"x": floats}, method="quantile", quantiles=(0.25, 0.75)),
        "bins": Discretize(lambda _: {"x": integers}, keys=["x"], bins=100, method="quantile"),
    }
