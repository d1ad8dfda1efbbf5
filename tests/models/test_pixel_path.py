"""The full-resolution path of segmentation networks, and bundles that were stored without it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.examples import make_labelled_patches
from support.networks import (
    SMALL_OPTIONS,
    build_test_network,
    make_input_shape,
    make_random_batch,
    skip_without_dependencies,
)
from support.twins import fit_test_model

from silvamap.core import storage
from silvamap.models.bundle import load_model, read_manifest, save_model


@pytest.mark.parametrize("architecture", ["m-moenet", "segformer", "swin-umamba"])
def test_prepared_network_separates_single_pixels_along_a_direction_of_low_variance(architecture):
    skip_without_dependencies(architecture)
    input_shape = make_input_shape(date_count=2, channel_count=2, side_length=32)
    batch = make_random_batch(input_shape)
    labels = torch.randint(2, (len(batch.values),), generator=torch.Generator().manual_seed(0))
    # A brightness that all channels share varies more than the classes differ.
    values = batch.values[:, :1, :1] + 0.05 * batch.values
    values[:, 1, 1] += 0.5 * labels
    overrides = SMALL_OPTIONS[architecture] | {"full_resolution": True, "pixel_steps": 300}
    network = build_test_network(architecture, input_shape, **overrides).eval()
    network.prepare_training(values, labels, torch.Generator())
    with torch.no_grad():
        logits = network(batch._replace(values=values))
    assert logits.isfinite().all()  # class 2 has no pixel
    assert (logits.argmax(-1) == labels[batch.index]).float().mean() > 0.99


def test_bundle_without_the_new_options_loads_in_the_published_form(tmp_path):
    pytest.importorskip("safetensors")
    windows = make_labelled_patches(32, scene_size=32, is_segmentation=True, kind="composite")
    published = {"view": "composite", "full_resolution": False}
    schedule = {"epochs": 1, "min_steps_per_epoch": 1}
    model = fit_test_model(
        "m-moenet", windows, **SMALL_OPTIONS["m-moenet"], **published, **schedule
    )
    save_model(model, tmp_path / "bundle")
    manifest = read_manifest(tmp_path / "bundle")
    new_names = {*published, "random_crops", "min_steps_per_epoch", "pixel_steps"}
    options = {name: value for name, value in manifest.options.items() if name not in new_names}
    storage.write_json(tmp_path / "bundle/model.json", replace(manifest, options=options).to_json())
    loaded = load_model(tmp_path / "bundle", "cpu", threads=1)
    assert (loaded.options.view, loaded.options.full_resolution) == ("composite", False)
    np.testing.assert_allclose(
        loaded.predict_samples(windows.patches), model.predict_samples(windows.patches), atol=1e-6
    )
