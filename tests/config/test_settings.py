from pathlib import Path

import pytest

from silvamap.config.loading import load_settings, parse_overrides
from silvamap.config.region import RegionSettings
from silvamap.config.settings import Settings
from silvamap.core.errors import UserError
from silvamap.io.region import build_region
from silvamap.workflow.model_specs import build_model_specs

VALID_SETTINGS = """\
region: {bounds: [0, 0, 300, 300], crs: "EPSG:32633", resolution: 30}
years: [2022]
sources:
  s2: {provider: simulated, product: sentinel-2}
  s1: {provider: simulated, product: sentinel-1}
labels: {path: my stands.gpkg, class_field: species, year: 2022}
models:
  gds-mamba: {learning_rate: 0.001}
  forest: {architecture: random-forest}
"""


def load_text(tmp_path, text=VALID_SETTINGS, *changes, encoding="utf-8"):
    path = tmp_path / "config.yaml"
    path.write_bytes(text.encode(encoding))
    return load_settings(path, parse_overrides(changes))


def test_load_settings_resolves_file_and_override_paths(tmp_path):
    settings = load_text(
        tmp_path, VALID_SETTINGS, "cache=shared cubes", "map.mask={2022: forest.tif}"
    )
    assert settings.labels.path == tmp_path / "my stands.gpkg"
    assert settings.output == tmp_path / "results"
    assert settings.cache == Path.cwd() / "shared cubes"
    assert settings.map.mask.get_path(2022) == Path.cwd() / "forest.tif"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (VALID_SETTINGS.replace("\n", "\r\n"), "utf-8-sig"),
        (VALID_SETTINGS, "utf-16"),
        (VALID_SETTINGS.replace("[2022]", "2022"), "utf-8"),
        (VALID_SETTINGS.replace("[2022]", '["2022", 2022]'), "utf-8"),
        (VALID_SETTINGS.replace("0.001", "1e-3"), "utf-8"),
        (VALID_SETTINGS + "season: {start: 1-1, end: 12-31}\nmap:\nareas:\n", "utf-8"),
    ],
)
def test_load_settings_accepts_equivalent_spellings(tmp_path, text, encoding):
    clean, varied = load_text(tmp_path), load_text(tmp_path, text, encoding=encoding)
    assert varied.model_dump(exclude={"models"}) == clean.model_dump(exclude={"models"})
    assert varied.models["gds-mamba"].build_options() == clean.models["gds-mamba"].build_options()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("split.blok_size=5", "split: unknown key 'blok_size'. Did you mean 'block_size'"),
        ("Years=[2020]", "unknown key 'Years'. Did you mean 'years'"),
        (
            "models.gds-mamba.epoch=3",
            "models.gds-mamba: unknown key 'epoch'. Did you mean 'epochs'",
        ),
        ("models.gds-mamba.epochs=0", "models.gds-mamba: epochs must be above 0"),
        ("models.gds-mamba.epochs=many", "models.gds-mamba.epochs: should be a valid integer"),
        ("models.randomforest={}", "Did you mean 'random-forest'"),
        ("models.forest.sources=[s3]", "there is no source 's3'"),
        ("map.model=gds", "map.model: there is no model 'gds'"),
        ("patch_size=4", "patch_size: a patch needs a centre pixel; use 3 or 5"),
        ("season.start=31-08", "season.start: '31-08' is no month and day"),
        ("region.crs=UTM33", "region.crs: 'UTM33' is no known CRS"),
        ("labels=null", "give labels or samples to train on"),
        ("map.mask={2021: a.tif}", "map.mask has no file for 2022"),
        ("seed", "write KEY=VALUE"),
    ],
)
def test_load_settings_error_names_key_and_remedy(tmp_path, change, message):
    with pytest.raises(UserError) as error:
        load_text(tmp_path, VALID_SETTINGS, change)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_SETTINGS + "years: [2023]\n", "line 10: 'years' appears twice"),
        (VALID_SETTINGS.replace("  s2", "\ts2"), "line 4"),
        ("", "holds no settings"),
    ],
)
def test_load_settings_reports_line_of_invalid_yaml(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_text(tmp_path, text)


def test_ensemble_excludes_ablation_variants(tmp_path):
    settings = load_text(
        tmp_path, VALID_SETTINGS, "models.gds-mamba.ablate=true", "models.ensemble={}"
    )
    model_specs = build_model_specs(settings, ["s2", "s1"])
    assert model_specs["ensemble"].members == ("gds-mamba", "forest", "lda", "mlp")
    assert model_specs["gds-mamba--without-s1"].sources == ("s2",)
    assert not model_specs["gds-mamba--no-graph"].options.graph
    assert [name for name, entry in model_specs.items() if entry.can_map] == [
        "gds-mamba",
        "forest",
        "ensemble",
        "lda",
        "mlp",
    ]


@pytest.mark.parametrize(
    ("changes", "expected_sources"),
    [
        ((), {"lda": None, "mlp": None}),
        (("models.ensemble.members=[forest]",), {}),
        (("models.linear={architecture: lda}",), {"mlp": None}),
        (("models.small={architecture: mlp, teacher: ensemble}",), {"lda": None, "mlp": None}),
        (("models.forest.sources=s1",), {"lda": None, "mlp": None}),
        (
            ("models.forest.sources=s1", "models.gds-mamba.sources=s1"),
            {"lda": ["s1"], "mlp": ["s1"]},
        ),
    ],
)
def test_ensemble_without_members_adds_missing_baselines(tmp_path, changes, expected_sources):
    settings = load_text(tmp_path, VALID_SETTINGS + "  ensemble: {}\n", *changes)
    added = {
        name: settings.models[name].sources for name in settings.models.keys() & {"lda", "mlp"}
    }
    assert added == expected_sources
    assert (
        Settings.model_validate(settings.model_dump(exclude_unset=True)).models == settings.models
    )


def test_ensemble_of_chips_adds_no_baselines(tmp_path):
    settings = load_text(tmp_path, "samples: {chips: chips}\nmodels: [rsmamba, ensemble]")
    assert list(settings.models) == ["rsmamba", "ensemble"]


def test_build_region_rounds_nearly_integer_size():
    grid = build_region(
        RegionSettings(bounds=(0.1, 0, 320.09999, 320.0001), crs="EPSG:32633", resolution=10)
    ).grid
    assert (grid.width, grid.height) == (32, 32)


@pytest.mark.parametrize(
    ("bounds", "crs", "resolution", "message"),
    [
        ((400e3, 5e6, 500e3, 5.1e6), "EPSG:32633", 0.0001, "0.0001 m across.*the metre"),
        ((14, 48, 15, 49), "EPSG:4326", 30, "the degree"),
        ((14, 48, 15, 49), "EPSG:32633", 30, "look like degrees"),
        ((48, 114, 49, 115), "EPSG:4326", 0.001, "longitude first"),
        ((0, 0, 2e6, 2e6), "EPSG:3035", 1, "over the limit"),
    ],
)
def test_build_region_rejects_implausible_grid(bounds, crs, resolution, message):
    with pytest.raises(UserError, match=message):
        build_region(RegionSettings(bounds=bounds, crs=crs, resolution=resolution))
