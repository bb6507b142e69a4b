import json

import chex
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxcovid import InputError, backbones, load_recipe, ops, recipes
from tests.helpers import ROOT, relative_error
from tests.reference import seeded

RECORDED = np.load(ROOT / "tests" / "reference" / "timm_outputs.npz")


def timm_tensors(name):
    shapes = json.loads(RECORDED[f"{name}.tensors"].item())
    return {key: np.asarray(seeded.tensor(key, shape)) for key, shape in shapes.items()}


def test_every_published_backbone_has_a_reference():
    published = {name: e.timm_name for name, e in backbones.REGISTRY.items() if e.timm_name}
    assert published == seeded.TIMM_NAMES


@pytest.mark.parametrize("name", seeded.TIMM_NAMES)
def test_weights_come_from_where_timm_gets_them(name):
    entry, theirs = backbones.lookup(name), json.loads(RECORDED[f"{name}.source"].item())
    assert theirs == {
        "hf_hub_id": f"timm/{entry.timm_name}" if entry.on_hub else None,
        "hf_hub_filename": None,
        "license": entry.licence.lower(),
    }


def test_every_shipped_recipe_can_download_its_weights():
    for recipe in map(load_recipe, recipes()):
        names = {member.backbone for member in recipe.members.values()} - {""}
        assert all(backbones.lookup(name).on_hub for name in names)
    with pytest.raises(InputError, match=r"not on the hub.*weights=FILE"):
        backbones.load("legacy_xception")


@pytest.mark.parametrize("name", seeded.TIMM_NAMES)
def test_matches_timm(name, tmp_path):
    save_file(timm_tensors(name), tmp_path / "weights")
    module, variables = backbones.load(name, weights=tmp_path / "weights")
    (tmp_path / "weights").unlink()
    maps = jax.jit(module.apply)(variables, seeded.images())
    assert maps.shape == tuple(RECORDED[f"{name}.shape"])
    assert relative_error(seeded.sample(maps), RECORDED[f"{name}.values"]) < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("blocks.6.0.bn3.bias"), "1 missing"),
        (lambda tensors: tensors.update(extra=np.ones(1, np.float32)), "1 unexpected"),
        (lambda tensors: tensors.update({"bn1.bias": np.ones(1, np.float32)}), "wrong shape"),
        (lambda tensors: tensors["conv_stem.weight"].fill(0), "damaged"),
    ],
)
def test_loader_is_strict_even_past_the_cut(change, message, tmp_path):
    tensors = timm_tensors("mobilenet_v2")
    change(tensors)
    save_file(tensors, tmp_path / "weights")
    with pytest.raises(InputError, match=message):
        backbones.load("mobilenet_v2", weights=tmp_path / "weights", stage="blocks.1")


def test_weights_that_cannot_be_had_are_an_error(monkeypatch, tmp_path):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(InputError, match=r"timm/vgg19.*train\.pretrained=false"):
        backbones.load("vgg19")
    (tmp_path / "junk").write_text("not tensors")
    with pytest.raises(InputError, match="safetensors"):
        backbones.load("vgg19", weights=tmp_path / "junk")


def test_a_cut_network_and_its_remainder_make_the_whole():
    whole, variables = backbones.load("resnet50", False, stage="layer2.0")
    first = jax.jit(whole.clone(until="layer1").apply)(variables, seeded.images())
    second = jax.jit(whole.clone(after="layer1.2").apply)(variables, first)
    assert relative_error(second, jax.jit(whole.apply)(variables, seeded.images())) < 1e-5
    cut = backbones.load("resnet50", False, stage="layer1")[1]
    chex.assert_trees_all_equal(cut, backbones.variables_of(whole.clone(until="layer1"), variables))
    with pytest.raises(InputError, match=r"layer4\.2"):
        backbones.load("resnet50", False, stage="layer5")


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 5e-2)])
def test_extractor_gives_the_modules_maps_for_any_batch(precision, tolerance):
    images = np.random.default_rng(0).integers(0, 256, (19, 40, 40), np.uint8)
    module, variables = backbones.load("efficientnet_b0", False, stage="blocks.1")
    extract = backbones.extractor("efficientnet_b0", False, stage="blocks.1", precision=precision)
    expected = jax.jit(module.apply)(variables, images)
    assert relative_error(jax.jit(extract)(images[:1]), expected[:1]) < tolerance
    assert relative_error(extract(images), expected) < tolerance
    with pytest.raises(InputError, match="uint8"):
        extract(images / 255)


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_a_grey_stem_equals_the_colour_one_in_value_and_gradient(bfloat16, tolerance):
    module, variables = backbones.load("resnet50", pretrained=False, stage="stem")
    images = np.random.default_rng(0).integers(0, 256, (3, 40, 36), np.uint8)

    def with_gradient(policy):
        def energy(params):
            maps = module.clone(policy=policy).apply(variables | {"params": params}, images)
            return (maps**2).sum(), maps

        return jax.tree.leaves(jax.jit(jax.grad(energy, has_aux=True))(variables["params"]))

    for ours, plain in zip(*map(with_gradient, (ops.Policy(bfloat16), ops.STOCK)), strict=True):
        assert relative_error(ours, plain) < tolerance
