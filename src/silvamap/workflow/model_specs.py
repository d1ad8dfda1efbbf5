"""The models of a study: those in the settings, and the variants that `ablate` adds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from silvamap.config.models import ModelSettings
from silvamap.config.settings import Settings
from silvamap.core.errors import UserError, format_suggestion
from silvamap.core.grid import Grid, divide_rounding_up
from silvamap.core.model_inputs import View
from silvamap.models.input_type import InputType
from silvamap.models.options import NetworkOptions, Options
from silvamap.models.options.tabular import EnsembleOptions
lazy from silvamap.models.bundle import read_manifest

WINDOW_SIZE_MULTIPLE = 32  # the total stride of segmentation encoders


@dataclass(frozen=True)
class ModelSpec:
    """One model to fit on each fold.

    Attributes:
        sources: The names of the sources that it reads.
        members: The names of an ensemble's members.
        parent: For an ablation variant, the name of the model that it varies.
        start_from: The bundle that it fine-tunes.
        explain: Whether it is a network whose explanations are requested.
    """

    name: str
    architecture: str
    options: Options
    sources: tuple[str, ...]
    members: tuple[str, ...] = ()
    parent: str | None = None
    start_from: Path | None = None
    explain: bool = False

    @property
    def view(self) -> View:
        return View(self.options.view, self.sources)

    @property
    def window_size(self) -> int | None:
        """The side length of a segmentation model's windows, in pixels."""
        return vars(self.options)["window"] if self.options.reads == InputType.WINDOW else None

    @property
    def teacher(self) -> str | None:
        """The name of the model that it is distilled from."""
        return getattr(self.options, "teacher", None)

    @property
    def is_network(self) -> bool:
        return isinstance(self.options, NetworkOptions)

    @property
    def can_map(self) -> bool:
        return self.parent is None and self.options.can_map


def build_model_specs(settings: Settings, source_names: list[str]) -> dict[str, ModelSpec]:
    """Return the models to fit by name, with each model's ablation variants after it.

    Args:
        settings: Without `labels` and `samples`, no model is fitted.
        source_names: The sources that the samples have: the study's, or those of a sample table.

    Raises:
        UserError: If an ensemble, `start_from` or `ablate` is inconsistent with other settings.
    """
    if not (settings.labels or settings.samples):
        return {}
    listed_specs = {
        name: _build_spec(name, model, source_names) for name, model in settings.models.items()
    }
    specs = {}
    for name, spec in listed_specs.items():
        if isinstance(spec.options, EnsembleOptions):
            spec = _resolve_members(spec, settings.models[name], listed_specs)
        if spec.teacher is not None:
            _validate_teacher(spec, settings, listed_specs)
        specs[name] = spec
        if settings.models[name].ablate:
            specs |= {variant.name: variant for variant in _build_ablation_variants(spec)}
    return specs


def limit_window_size(spec: ModelSpec, grid: Grid) -> ModelSpec:
    """Shrink a segmentation model's window to the smallest valid size that covers `grid`."""
    side_length = max(grid.height, grid.width)
    covering_size = divide_rounding_up(side_length, WINDOW_SIZE_MULTIPLE) * WINDOW_SIZE_MULTIPLE
    if spec.start_from or not spec.window_size or spec.window_size <= covering_size:
        return spec
    options = replace(spec.options, window=covering_size)  # type: ignore[call-arg]
    return replace(spec, options=options)


def find_max_patch_size(settings: Settings, specs: Iterable[ModelSpec]) -> int:
    """Return the largest patch size of `specs`, or 1 if all of them read single pixels."""
    sizes = (
        read_manifest(spec.start_from).patch_size
        if spec.start_from and spec.options.reads == InputType.PATCH
        else settings.patch_size
        for spec in specs
        if spec.options.reads != InputType.PIXEL
    )
    return max(sizes, default=1)


def list_explained_models(settings: Settings, specs: Mapping[str, ModelSpec]) -> list[str]:
    """Return the models that get an explain job."""
    if network_names := [name for name, spec in specs.items() if spec.explain]:
        return network_names
    # Temporal profiles need no network, so a study without one still gets them.
    first_name = next((name for name, spec in specs.items() if not spec.members), None)
    return [first_name] if first_name and settings.models[first_name].explain else []


def list_permuted_models(settings: Settings, specs: Mapping[str, ModelSpec]) -> list[str]:
    """Return the models whose permutation importance is measured."""
    return [
        name
        for name, spec in specs.items()
        if not (spec.is_network or spec.parent) and settings.models[name].explain
    ]


def _build_spec(name: str, model: ModelSettings, source_names: list[str]) -> ModelSpec:
    sources = tuple(source for source in source_names if source in (model.sources or source_names))
    spec = ModelSpec(
        name, model.architecture, model.build_options(), sources, start_from=model.start_from
    )
    pretrain_epochs = getattr(spec.options, "pretrain_epochs", 0)
    if model.start_from and pretrain_epochs:
        raise UserError(f"models.{name}: start_from supplies the weights. Remove pretrain_epochs.")
    if model.start_from:
        spec = _apply_pretrained_options(spec, model, model.start_from)
    return replace(spec, explain=model.explain and spec.is_network)


def _apply_pretrained_options(
    spec: ModelSpec, model: ModelSettings, bundle_directory: Path
) -> ModelSpec:
    """Give a fine-tuned network the structure and the sources of the stored one."""
    setting = f"models.{spec.name}.start_from"
    manifest = read_manifest(bundle_directory)
    if manifest.architecture != spec.architecture or not spec.is_network:
        raise UserError(
            f"{setting}: {bundle_directory} holds a {manifest.architecture}, and this model is a "
            f"{spec.architecture}. Only a network can be fine-tuned, as its own architecture."
        )
    training_option_names = {field.name for field in fields(NetworkOptions)}
    training_option_names |= {"backend", "random_crops", "min_steps_per_epoch", "pixel_steps"}
    structure_options = {
        name: value for name, value in manifest.options.items() if name not in training_option_names
    }
    user_options: dict[str, Any] = {**(model.model_extra or {}), "sources": model.sources}
    for name in user_options.keys() - training_option_names:
        if user_options[name] is not None and user_options[name] != structure_options.get(name):
            raise UserError(f"{setting} fixes the network's shape and inputs. Remove {name}.")
    options = model.build_options(**structure_options)
    return replace(spec, options=options, sources=manifest.views[0].sources)


def _resolve_members(
    spec: ModelSpec, model: ModelSettings, listed_specs: Mapping[str, ModelSpec]
) -> ModelSpec:
    assert isinstance(spec.options, EnsembleOptions)
    setting = f"models.{spec.name}"
    eligible_names = [
        name
        for name, other in listed_specs.items()
        if other.can_map and not isinstance(other.options, EnsembleOptions) and not other.teacher
    ]
    members = spec.options.members or tuple(eligible_names)
    if model.sources or model.ablate:
        raise UserError(
            f"{setting}: an ensemble takes no sources or ablate. Set them on its members."
        )
    if not members:
        raise UserError(f"{setting}: an ensemble needs other models to combine. Add one to models.")
    for member in members:
        if member not in eligible_names:
            raise UserError(
                f"{setting}.members: '{member}' is not a listed model that can map, or is an "
                f"ensemble or a student. {format_suggestion(member, eligible_names)}"
            )
    sources = dict.fromkeys(source for member in members for source in listed_specs[member].sources)
    return replace(spec, members=members, sources=tuple(sources))


def _validate_teacher(
    spec: ModelSpec, settings: Settings, listed_specs: Mapping[str, ModelSpec]
) -> None:
    setting = f"models.{spec.name}.teacher"
    if not settings.labels:
        raise UserError(f"{setting}: a sample table has no unlabelled pixels. Remove teacher.")
    names = [name for name, other in listed_specs.items() if other.can_map and not other.teacher]
    if spec.teacher not in names:
        raise UserError(
            f"{setting}: '{spec.teacher}' is not a listed model that can map, or has a teacher "
            f"itself. {format_suggestion(str(spec.teacher), names)}"
        )


def _build_ablation_variants(spec: ModelSpec) -> list[ModelSpec]:
    def build_variant(suffix: str, **changes: Any) -> ModelSpec:
        name = f"{spec.name}--{suffix}"
        return replace(spec, name=name, parent=spec.name, explain=False, **changes)

    if spec.start_from:
        raise UserError(
            f"models.{spec.name}: start_from fixes the network's shape and inputs. Remove ablate."
        )
    variants = [
        build_variant(suffix, options=replace(spec.options, **changes))
        for suffix, changes in spec.options.list_ablations().items()
    ]
    if len(spec.sources) > 1:
        for omitted_source in spec.sources:
            sources = tuple(source for source in spec.sources if source != omitted_source)
            variants.append(build_variant(f"without-{omitted_source}", sources=sources))
    return variants
