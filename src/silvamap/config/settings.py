"""A study's settings, and the rules that tie its sections together."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from silvamap.config.areas import AreaSettings
from silvamap.config.base import Name, OneOrMany, Section, UserPath, Year
from silvamap.config.features import FeatureSettings
from silvamap.config.labels import (
    ClassSettings,
    Labels,
    LabelSettings,
    SampleSettings,
    SplitSettings,
)
from silvamap.config.mapping import MapSettings, ReportSettings
from silvamap.config.models import ModelSettings, add_ensemble_baselines
from silvamap.config.region import RegionSettings, SeasonSettings
from silvamap.config.sources import SourceSettings
from silvamap.core.errors import format_suggestion


class Settings(Section):
    output: UserPath = Field(Path("results"), validate_default=True)
    """The directory for all results."""
    cache: UserPath | None = None
    """A directory for imagery, which studies may share. By default `cubes` under `output`."""
    seed: NonNegativeInt = 0
    """Seeds every random choice."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    region: RegionSettings | None = None
    """Where to map, and on which grid."""
    season: SeasonSettings = Field(default_factory=SeasonSettings)
    """The part of each year to use."""
    years: Annotated[list[Year], OneOrMany] = []
    """The seasons to map, each named by the year in which it starts."""
    training_years: Annotated[list[Year], OneOrMany] = []
    """Those of `years` in which labelled pixels are trained on too, where unchanged."""
    sources: dict[Name, SourceSettings] = {}
    """The imagery, under names of your choice."""
    features: FeatureSettings = Field(default_factory=FeatureSettings)
    """The input features of the models."""
    labels: Labels | None = None
    """Labelled stands, plots or a class raster; or a list of them, whose classes merge by name."""
    samples: SampleSettings | None = None
    """In place of `labels`: a table that already holds band values, or chips."""
    patch_size: Annotated[int, Field(ge=1, le=65)] = 13
    """Pixels a side of the patch that patch models see. Odd."""
    split: SplitSettings = Field(default_factory=SplitSettings)
    """How samples are held out."""
    models: dict[Name, ModelSettings] = Field(
        dict.fromkeys(["gds-mamba", "mlp", "lda", "random-forest", "ensemble"]),  # type: ignore[dict-item]
        validate_default=True,
    )
    """The models to fit and compare, under names of your choice."""
    map: MapSettings = Field(default_factory=MapSettings)
    """How maps are made."""
    areas: AreaSettings = Field(default_factory=AreaSettings)
    """Zones, reference samples, stands and change."""
    report: ReportSettings = Field(default_factory=ReportSettings)
    """The report."""

    @property
    def label_files(self) -> tuple[LabelSettings, ...]:
        """The setting `labels` as a tuple, which is empty if there are none."""
        return (self.labels,) if isinstance(self.labels, LabelSettings) else self.labels or ()

    @property
    def stand_labels(self) -> LabelSettings | None:
        """The label file that is also `areas.stands`, and so gives their inventory species."""
        if not (stands := self.areas.stands) or stands.class_field:
            return None
        location = stands.path, stands.layer
        return next(
            (file for file in self.label_files if (file.path, file.layer) == location), None
        )

    @property
    def class_settings(self) -> ClassSettings:
        """The section that gives the limits on samples: the first label file, or `samples`."""
        section = next(iter(self.label_files), self.samples)
        assert section, "a study that only maps with a stored model has no class settings"
        return section

    @field_validator("years", "training_years")
    @classmethod
    def _sort_years(cls, years: list[int]) -> list[int]:
        return sorted(set(years))

    @field_validator("patch_size")
    @classmethod
    def _require_odd_size(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError(f"a patch needs a centre pixel; use {size - 1} or {size + 1}")
        return size

    @field_validator("models", mode="before")
    @classmethod
    def _infer_architectures(cls, models: Any) -> Any:
        if isinstance(models, list) and all(isinstance(name, str) for name in models):
            models = dict.fromkeys(models)
        if not isinstance(models, dict):
            return models or {}
        return {
            name: {"architecture": name, **(raw_config or {})}
            if isinstance(raw_config, dict | None)
            else raw_config
            for name, raw_config in models.items()
        }

    @field_validator("models")
    @classmethod
    def _add_ensemble_baselines(
        cls, models: dict[str, ModelSettings], info: ValidationInfo
    ) -> dict[str, ModelSettings]:
        """Chips get none: the baselines read one pixel, and a chip's class lies in its texture."""
        samples = info.data.get("samples")
        return models if samples and samples.chips else add_ensemble_baselines(models)

    @model_validator(mode="before")
    @classmethod
    def _add_worldcover_source(cls, raw_config: Any) -> Any:
        """`map.mask.source: worldcover` needs no entry under `sources`."""
        match raw_config:
            case {"map": {"mask": {"source": "worldcover"}}, "sources": dict(sources)}:
                default = {"provider": "stac", "product": "worldcover"}
                worldcover = sources.get("worldcover", default)
                return {**raw_config, "sources": {**sources, "worldcover": worldcover}}
        return raw_config

    @property
    def model_source_names(self) -> list[str]:
        """The sources that models may read: all but the forest mask."""
        mask_source = self.map.mask and self.map.mask.source
        return [name for name in self.sources if name != mask_source]

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        if self.labels and self.samples:
            raise ValueError("give labels or samples, not both")
        if not (self.labels or self.samples or self.map.bundle):
            raise ValueError("give labels or samples to train on, or map.bundle to map with")
        if not self.samples or self.region or self.sources:
            for key in ("region", "sources"):
                if not getattr(self, key):
                    raise ValueError(f"{key} is missing; imagery needs both region and sources")
        if self.years and not self.region:
            raise ValueError("years are the seasons to map, which needs region and sources")
        if not self.labels and self.region and not self.years:
            raise ValueError("years is missing; list the seasons to map")
        if (self.labels or self.samples) and not self.models:
            raise ValueError("models is empty; list one, e.g. random-forest: {}")
        if mask := self.map.mask:
            for year in self.years:
                if not (mask.get_path(year) or mask.source):
                    raise ValueError(f"map.mask has no file for {year}; add that year, or path")
            if mask.source and mask.source not in self.sources:
                suggestion = format_suggestion(mask.source, [*self.sources, "worldcover"])
                raise ValueError(f"map.mask.source: '{mask.source}' is no source. {suggestion}")
            if self.sources and not self.model_source_names:
                raise ValueError("sources holds only the mask of map.mask.source; add imagery")
        return self

    @model_validator(mode="after")
    def _validate_years(self) -> Self:
        if self.training_years and not self.labels:
            raise ValueError("training_years needs labels, whose pixels it reads in those years")
        change = self.areas.change
        for key, years in (
            ("training_years", self.training_years),
            ("areas.change.pairs", [year for pair in change.pairs or () for year in pair]),
        ):
            if unmapped_years := set(years) - set(self.years):
                raise ValueError(f"{key}: {min(unmapped_years)} is not mapped; add it to years")
        for reference in change.reference:
            if reference.years not in change.list_pairs(self.years):
                raise ValueError(
                    f"areas.change.reference.years: {list(reference.years)} are not compared; add "
                    "them to years and to areas.change.pairs"
                )
        return self

    @model_validator(mode="after")
    def _validate_models(self) -> Self:
        for name, model in self.models.items():
            try:
                model.build_options()
            except ValidationError as error:
                detail = error.errors()[0]
                key = ".".join(map(str, ("models", name, *detail["loc"][:1])))
                raise ValueError(f"{key}: {format_validation_error(detail)}") from None
            except ValueError as error:
                raise ValueError(f"models.{name}: {error}") from None
            if name == "best" or "--" in name:
                raise ValueError(f"models.{name}: 'best' and '--' are reserved; rename the model")
            if model.sources and self.samples:
                raise ValueError(f"models.{name}.sources: a table is one source; use samples.bands")
            for source in set(model.sources or ()) - set(self.sources):
                hint = format_suggestion(source, self.sources)
                raise ValueError(f"models.{name}.sources: there is no source '{source}'. {hint}")
        if not self.map.bundle and self.map.model not in ("best", *self.models):
            hint = format_suggestion(self.map.model, ["best", *self.models])
            raise ValueError(f"map.model: there is no model '{self.map.model}'. {hint}")
        return self


def format_validation_error(detail: Any) -> str:
    """Return a short message for one entry of `ValidationError.errors()`."""
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    if detail["type"] == "missing":
        return "is missing; add it"
    if detail["type"] in ("model_type", "dict_type"):
        return f"should be a section of keys and values, not {detail['input']!r}"
    return f"{detail['msg'].removeprefix('Input ')}, not {detail['input']!r}"
