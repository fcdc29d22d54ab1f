"""Keras layers, action heads, CTC functions and action search for robot models."""

from t2r.layers.action_heads import (
    ActionHead,
    DiscreteHead,
    FlowMatchingHead,
    GaussianMixtureHead,
    RegressionHead,
)
from t2r.layers.cem import CrossEntropyMethod
from t2r.layers.ctc import ctc_loss
from t2r.layers.ctc_decoding import beam_decode, edit_distance, greedy_decode
from t2r.layers.film_resnet import FilmResNet
from t2r.layers.normalization import ImageNormReLU
from t2r.layers.residual_mlp import ResidualMLP
from t2r.layers.spatial_softmax import SpatialSoftmax
from t2r.layers.spatial_softmax_tower import SpatialSoftmaxTower
from t2r.layers.temporal_encoders import CausalAttentionEncoder, RecurrentEncoder
from t2r.layers.text_encoder import TextEncoder

__all__ = [
    "ActionHead",
    "CausalAttentionEncoder",
    "CrossEntropyMethod",
    "DiscreteHead",
    "FilmResNet",
    "FlowMatchingHead",
    "GaussianMixtureHead",
    "ImageNormReLU",
    "RecurrentEncoder",
    "RegressionHead",
    "ResidualMLP",
    "SpatialSoftmax",
    "SpatialSoftmaxTower",
    "TextEncoder",
    "beam_decode",
    "ctc_loss",
    "edit_distance",
    "greedy_decode",
]
