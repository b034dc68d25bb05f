"""Every stock layer of Haiku and Keras, as `tests/sweeps` has those of Flax and Equinox."""

import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras import layers

from tests.sweeps.layers import BY_RANK, IMAGE, LINE, WIDTH, Layer, between_matrices, classes_in, covered, ids_of
from tests.sweeps.settings import assert_like_jit, cases

RANKS = 1, 2, 3


def unrolled(core, x, inputs=None):
    start = jax.tree.map(lambda state: state.astype(x.dtype), core.initial_state(len(x)))
    return hk.dynamic_unroll(core, inputs or x, start, time_major=False)[0]


def averaged(x, wrapper):
    weights = {"layer": {"w": hk.get_parameter("w", (WIDTH, WIDTH), init=hk.initializers.RandomNormal())}}
    return x @ (weights["layer"]["w"] + wrapper(weights)["layer"]["w"]).astype(x.dtype)


def by_rank(pattern, *arguments, **options):
    def entry(rank):
        return lambda x: getattr(hk, pattern.format(rank))(*arguments, **options)(x), BY_RANK[rank]

    return {pattern.format(rank): entry(rank) for rank in RANKS}


# A function of the input, and the shape of one example.
HAIKU = {
    **by_rank("Conv{}D", 6, 2, feature_group_count=2),
    **by_rank("Conv{}DTranspose", 6, 2, stride=2),
    **by_rank("DepthwiseConv{}D", 2, 3),
    **{
        f"Conv{rank}DLSTM": (
            lambda x, rank=rank: unrolled(getattr(hk, f"Conv{rank}DLSTM")(x.shape[2:-1], 2, 2), x),
            BY_RANK[rank + 1],
        )
        for rank in RANKS
    },
    "AvgPool": (lambda x: hk.AvgPool(2, 1, "SAME")(x), IMAGE),
    "BatchNorm": (lambda x: hk.BatchNorm(True, True, 0.9)(x, is_training=True), LINE),
    "Bias Flatten Reshape": (lambda x: hk.Reshape((2, -1))(hk.Flatten()(hk.Bias()(x))), LINE),
    "DeepRNN IdentityCore": (lambda x: unrolled(hk.DeepRNN([hk.GRU(WIDTH), jnp.tanh, hk.IdentityCore()]), x), LINE),
    "EMAParamsTree": (lambda x: averaged(x, hk.EMAParamsTree(0.9)), LINE),
    "Embed": (lambda x: x * hk.Embed(8, WIDTH)(ids_of(x)), LINE),
    "ExponentialMovingAverage": (lambda x: x - hk.ExponentialMovingAverage(0.9)(x.mean((0, 1))), LINE),
    "GRU": (lambda x: unrolled(hk.GRU(WIDTH), x), LINE),
    "GroupNorm": (lambda x: hk.GroupNorm(2)(x), IMAGE),
    "InstanceNorm": (lambda x: hk.InstanceNorm(True, True)(x), IMAGE),
    "LSTM": (lambda x: unrolled(hk.LSTM(WIDTH), x), LINE),
    "LayerNorm": (lambda x: hk.LayerNorm(-1, True, True)(x), LINE),
    "Linear Sequential": (lambda x: hk.Sequential([hk.Linear(8), jax.nn.gelu, hk.Linear(3)])(x), LINE),
    "MaxPool": (lambda x: hk.MaxPool(2, 2, "VALID")(x), IMAGE),
    "MultiHeadAttention": (
        lambda x: hk.MultiHeadAttention(2, 4, 1.0)(x, x, x, np.tri(18, dtype=bool)[None, None]),
        (18, WIDTH),
    ),
    "RMSNorm": (lambda x: hk.RMSNorm(-1)(x), LINE),
    "ResetCore": (lambda x: unrolled(hk.ResetCore(hk.IdentityCore()), x, (x, ids_of(x) == 1)), LINE),
    "SNParamsTree": (lambda x: averaged(x, hk.SNParamsTree()), LINE),
    "SeparableDepthwiseConv2D": (lambda x: hk.SeparableDepthwiseConv2D(2, 3)(x), IMAGE),
    "SpectralNorm": (lambda x: hk.SpectralNorm()(x), LINE),
    "VanillaRNN": (lambda x: unrolled(hk.VanillaRNN(WIDTH), x), LINE),
    ": dropout": (lambda x: hk.dropout(hk.next_rng_key(), 0.3, x), LINE),
}


def in_haiku(fn):
    def layer(dtype, x):
        module = hk.transform_with_state(fn)
        params, state = jax.jit(module.init)(jax.random.key(0), x)
        return Layer(lambda params, state, x, key: module.apply(params, state, key, x), params, state)

    return layer


@pytest.mark.sweep(every=15)
@cases(HAIKU)
def test_a_layer_of_haiku(name, dtype, setting):
    fn, shape = HAIKU[name]
    mixes_examples = name in ("BatchNorm", "ExponentialMovingAverage", "SpectralNorm")
    assert_like_jit(between_matrices(in_haiku(fn), shape), dtype, setting, may_be_refused=mixes_examples)


def entry(name, *arguments, shape=LINE, inputs=lambda x: x, **options):
    return {name: (lambda: getattr(layers, name)(*arguments, **options), shape, inputs)}


def of_each_rank(pattern, *arguments, extra_dims=0, **options):
    entries = (entry(pattern.format(rank), *arguments, shape=BY_RANK[rank + extra_dims], **options) for rank in RANKS)
    return {name: x for found in entries for name, x in found.items()}


def each(names, *arguments, **options):
    return {name: entry(name, *arguments, **options)[name] for name in names.split()}


def pair(x):
    return [x, jnp.sin(x)]


def picture(x):
    return jax.nn.sigmoid(x[..., :3])


PICTURE = {"shape": (8, 8, WIDTH), "inputs": picture}
IN_RANGE = PICTURE | {"value_range": (0, 1)}
# A function that makes the layer, the shape of one example, and a function that makes the layer's inputs of that.
KERAS = {
    **of_each_rank("AdaptiveAveragePooling{}D", 2),
    **of_each_rank("AdaptiveMaxPooling{}D", 2),
    **of_each_rank("AveragePooling{}D", 2),
    **of_each_rank("Conv{}D", 6, 2, groups=2),
    **of_each_rank("Conv{}DTranspose", 6, 2, 2),
    **of_each_rank("ConvLSTM{}D", 2, 2, extra_dims=1),
    **of_each_rank("GlobalAveragePooling{}D"),
    **of_each_rank("GlobalMaxPooling{}D"),
    **of_each_rank("MaxPooling{}D", 2),
    **of_each_rank("SpatialDropout{}D", 0.3, seed=1),
    **of_each_rank("UpSampling{}D", 2),
    **of_each_rank("ZeroPadding{}D", 1),
    **entry("Cropping1D", 1),
    **entry("Cropping2D", 1, shape=IMAGE),
    **entry("Cropping3D", ((1, 1), (0, 1), (1, 0)), shape=BY_RANK[3]),
    **each("Add Average Concatenate Maximum Minimum Multiply Subtract", inputs=pair),
    **each("AdditiveAttention Attention", shape=(16, WIDTH), inputs=pair),
    **each("AlphaDropout Dropout GaussianDropout GaussianNoise", 0.3, seed=1),
    **each("BatchNormalization ELU Flatten Identity LayerNormalization LeakyReLU Masking PReLU RMSNormalization"),
    **each("ReLU Softmax UnitNormalization"),
    **each("Dense GRU LSTM SimpleRNN", WIDTH),
    **entry("Activation", "gelu"),
    **entry("ActivityRegularization", l2=0.1),
    **entry("DepthwiseConv1D", 3),
    **entry("DepthwiseConv2D", 3, shape=IMAGE),
    **entry("Dot", 2, normalize=True, inputs=pair),
    **entry("EinsumDense", "btf,fhd->bthd", (6, 2, 4), bias_axes="hd"),
    **each("Embedding ReversibleEmbedding", 8, WIDTH, inputs=ids_of),
    **entry("GroupNormalization", 2),
    "GroupedQueryAttention": (lambda: layers.GroupQueryAttention(4, 4, 2), (16, WIDTH), lambda x: (x, x)),
    **entry("Lambda", jnp.sin),
    **entry("MultiHeadAttention", 2, 4, shape=(16, WIDTH), inputs=lambda x: (x, x)),
    **entry("Permute", (2, 1)),
    **entry("RepeatVector", 2, inputs=lambda x: x.mean(1)),
    **entry("Reshape", (3, -1)),
    **entry("SeparableConv1D", 6, 3),
    **entry("SeparableConv2D", 6, 3, shape=IMAGE),
    "Bidirectional": (lambda: layers.Bidirectional(layers.LSTM(WIDTH, return_sequences=True)), LINE, lambda x: x),
    "GRUCell LSTMCell RNN SimpleRNNCell StackedRNNCells": (
        lambda: layers.RNN([layers.GRUCell(2), layers.LSTMCell(2), layers.SimpleRNNCell(2)]),
        LINE,
        lambda x: x,
    ),
    "SpectralNormalization": (lambda: layers.SpectralNormalization(layers.Dense(6)), LINE, lambda x: x),
    "TimeDistributed": (lambda: layers.TimeDistributed(layers.Conv1D(6, 2)), IMAGE, lambda x: x),
    # Preprocessing, as far as it runs in JAX.
    **each("AutoContrast ContrastLimitedAdaptiveHistogramEqualization", **IN_RANGE),
    **each("RandAugment RandomErasing RandomGaussianBlur", seed=1, **IN_RANGE),
    **each("RandomBrightness RandomColorDegeneration RandomContrast RandomHue RandomInvert", 0.5, seed=1, **IN_RANGE),
    **each("RandomSaturation RandomSharpness", 0.5, seed=1, **IN_RANGE),
    **each("CutMix MixUp RandomFlip RandomGrayscale RandomPerspective", seed=1, **PICTURE),
    **each("RandomRotation RandomZoom", 0.2, seed=1, **PICTURE),
    **each("RandomShear RandomTranslation", 0.2, 0.2, seed=1, **PICTURE),
    **each("CenterCrop Resizing", 5, 6, **PICTURE),
    **entry("RandomColorJitter", brightness_factor=0.2, hue_factor=0.2, seed=1, **IN_RANGE),
    **entry("RandomPosterization", 4, seed=1, **IN_RANGE),
    **entry("Solarization", 0.2, 0.5, seed=1, **IN_RANGE),
    **entry("CategoryEncoding", 8, inputs=ids_of),
    **entry("Discretization", [0.5, 2.5], inputs=lambda x: ids_of(x).astype(np.float32)),
    **entry("MelSpectrogram", 8, 4, num_mel_bins=4, inputs=lambda x: x.reshape(len(x), -1).astype("float32")),
    **entry("Normalization", mean=0.5, variance=2.0),
    **entry("Rescaling", 2.0, 1.0),
    **entry("STFTSpectrogram", "real", 4, 2, 4, dtype="float32"),
    "Equalization": (lambda: layers.Lambda(layers.Equalization((0, 1)), (8, 8, 3)), (8, 8, WIDTH), picture),
    "Pipeline": (lambda: layers.Pipeline([layers.Rescaling(2.0), layers.RandomFlip(seed=1)]), IMAGE, lambda x: x),
}
NOT_IN_JAX = "HashedCrossing Hashing IntegerLookup StringLookup TextVectorization TFSMLayer TorchModuleWrapper"
NOT_UNDER_JIT = "RandomCrop RandomElasticTransform"
DIFFERS_IN_EACH_TRACE = "AugMix"  # It draws from Python's `random`.
NO_ARITHMETIC_OF_THEIR_OWN = "FlaxLayer InputLayer JaxLayer Layer MaxNumBoundingBoxes Wrapper"


def in_keras(make, inputs):
    def layer(dtype, x):
        def arguments(x):
            given = jax.tree.map(jnp.asarray, inputs(x))
            return given if isinstance(given, tuple) else (given,)

        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy("float32" if dtype == "float32" else f"mixed_{dtype}")
        try:
            symbols = jax.tree.map(lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype.name), arguments(x))
            module = keras.Model(list(symbols), make()(*symbols))
        finally:
            keras.config.set_dtype_policy("float32")

        def apply(params, variables, x, key):
            return module.stateless_call(params, variables, list(arguments(x)), training=True)

        values = ([v.value for v in own] for own in (module.trainable_variables, module.non_trainable_variables))
        return Layer(apply, *values)

    return layer


@pytest.mark.sweep(every=15)
@cases(KERAS)
def test_a_layer_of_keras(name, dtype, setting):
    make, shape, inputs = KERAS[name]
    build = between_matrices(in_keras(make, inputs), shape)
    assert_like_jit(build, dtype, setting, may_be_refused=name == "BatchNormalization")


def test_no_layer_is_missing():
    assert classes_in(hk, hk.Module) - covered(HAIKU) <= {"ConvND", "ConvNDTranspose", "Module", "RNNCore"}
    left_out = set(f"{NOT_IN_JAX} {NOT_UNDER_JIT} {DIFFERS_IN_EACH_TRACE} {NO_ARITHMETIC_OF_THEIR_OWN}".split())
    assert classes_in(layers, keras.Layer) - covered(KERAS) <= left_out
