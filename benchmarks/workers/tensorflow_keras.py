"""Keras on TensorFlow, the papers' stack."""

import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks.workers.protocol import CONVLSTM, timed


def inference(case):
    model, images = _backbone(case), _images(case)
    forward = tf.function(lambda x: model(_normalised(x), training=False))
    return timed(lambda: forward(images).numpy(), len(images))


def training(case):
    backbone, output = _backbone(case), layers.Dense(3, dtype="float32")
    output.build((None, backbone.output.shape[-1]))

    def forward(x):
        maps = backbone(_normalised(x), training=case["batch_norm"] == "batch")
        return output(tf.reduce_mean(maps, (1, 2)))

    weights = backbone.trainable_weights + output.trainable_weights
    return _time_steps(forward, weights, keras.optimizers.Adam(1e-9), _images(case))


def head(case):
    _set_precision(case)
    model = _papers_head((7, 7, 512))
    optimiser, maps = keras.optimizers.RMSprop(1e-9), tf.random.uniform((32, 7, 7, 512))
    return _time_steps(lambda x: model(x, training=True), model.trainable_weights, optimiser, maps)


def convlstm(case):
    _set_precision(case)
    batch, side, channels, width, kernel = CONVLSTM
    layer = layers.ConvLSTM2D(width, kernel, padding="same")
    x = tf.random.normal((batch, case["steps"], side, side, channels))
    layer(x)

    @tf.function
    def gradient(x):
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(layer(x))
        return tape.gradient(total, layer.trainable_weights)

    return timed(lambda: gradient(x)[0].numpy(), batch)


def papers_job(case):
    """As the authors train: `fit` runs the frozen backbone on every image in every epoch.

    A few steps are timed. Start-up, decoding and the test set are left out, in Keras's favour.
    """
    paths = [
        path for path in sorted(Path(case["data"]).rglob("*")) if path.suffix in (".jpg", ".png")
    ]
    images = np.stack(
        [keras.utils.load_img(path, target_size=(224, 224)) for path in paths[:32]]
    ) / np.float32(255)
    labels, seconds = np.arange(32) % 3, 0
    for name in ("VGG19", "InceptionV3", "MobileNet"):
        backbone = _backbone({"keras": name, "size": 224, "bfloat16": False})
        backbone.trainable = False
        model = keras.Sequential([backbone, _papers_head(backbone.output.shape[1:])])
        model.compile(
            keras.optimizers.RMSprop(2e-4), keras.losses.SparseCategoricalCrossentropy(True)
        )
        for call, share in ((model.train_on_batch, 0.72), (model.test_on_batch, 0.08)):
            call(images, labels)
            start = time.perf_counter()
            call(images, labels)
            seconds += (time.perf_counter() - start) / 32 * share * len(paths) * case["epochs"]
    return {"seconds": [seconds]}


def _papers_head(shape):
    maps = keras.Input(shape)
    x = layers.ConvLSTM2D(512, 1, padding="same")(layers.Reshape((1, *shape))(maps))
    x = layers.ReLU()(layers.BatchNormalization()(x))
    gate = layers.Dense(32, "relu")(layers.GlobalAveragePooling2D(keepdims=True)(x))
    x = layers.Flatten()(x * layers.Dense(512, "sigmoid")(gate))
    x = layers.Dense(4096, "relu")(layers.Dense(4096, "relu")(x))
    return keras.Model(maps, layers.Dense(3, dtype="float32")(x))


def _time_steps(forward, weights, optimiser, inputs):
    labels = tf.range(len(inputs)) % 3
    optimiser.build(weights)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                keras.losses.sparse_categorical_crossentropy(labels, forward(x), True)
            )
        optimiser.apply(tape.gradient(loss, weights), weights)
        return loss

    return timed(lambda: step(inputs).numpy(), len(inputs))


def _set_precision(case):
    keras.mixed_precision.set_global_policy("mixed_bfloat16" if case["bfloat16"] else "float32")


def _backbone(case):
    _set_precision(case)
    build = getattr(keras.applications, case["keras"])
    return build(include_top=False, weights=None, input_shape=(case["size"], case["size"], 3))


def _normalised(images):
    return tf.repeat(tf.cast(images, tf.float32)[..., None] / 127.5 - 1, 3, -1)


def _images(case):
    return tf.constant(
        np.random.default_rng(0).integers(
            0, 256, (case["batch"], case["size"], case["size"]), np.uint8
        )
    )
