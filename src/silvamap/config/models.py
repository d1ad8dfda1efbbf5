"""Settings of one model."""

from dataclasses import fields
from typing import Annotated, Any

from pydantic import ConfigDict, TypeAdapter

from silvamap.config.base import OneOrMany, Section, UserPath, reject_unknown_keys
from silvamap.core.errors import format_suggestion
from silvamap.models.options import Options
from silvamap.models.registry import ARCHITECTURES

# They fit in seconds, and one of them is the best single model on most data.
ENSEMBLE_BASELINES = ("lda", "mlp")


class ModelSettings(Section):
    """Any further key is an option of the architecture."""

    model_config = ConfigDict(extra="allow")

    architecture: str
    """What kind of model it is. By default its name."""
    sources: Annotated[list[str], OneOrMany] | None = None
    """The sources that it reads. By default all."""
    ablate: bool = False
    """Also fit its published variants, and one without each source, into `ablations.csv`."""
    explain: bool = True
    """Write attributions and embeddings for a network, and importances for any other model."""
    start_from: UserPath | None = None
    """A stored network's bundle to fine-tune. It supplies the architecture's shape and inputs."""

    def build_options(self, **changes: Any) -> Options:
        if self.architecture not in ARCHITECTURES:
            hint = format_suggestion(self.architecture, ARCHITECTURES)
            raise ValueError(f"unknown architecture '{self.architecture}'. {hint}")
        options_class = ARCHITECTURES[self.architecture].options_class
        raw_options = {**(self.model_extra or {}), **changes}
        option_names = [field.name for field in fields(options_class)]
        reject_unknown_keys(raw_options, [*option_names, *type(self).model_fields])
        return TypeAdapter(options_class).validate_python(raw_options)

    def get_option(self, name: str) -> Any:
        """Return the value that the settings give an option of the architecture, or None."""
        return (self.model_extra or {}).get(name)


def add_ensemble_baselines(models: dict[str, ModelSettings]) -> dict[str, ModelSettings]:
    """Add the `ENSEMBLE_BASELINES` that `models` lacks, if an ensemble does not name its members.

    They read only the sources that the listed members read.
    """
    ensembles = [model for model in models.values() if model.architecture == "ensemble"]
    if all(ensemble.get_option("members") for ensemble in ensembles):
        return models
    members = [
        model
        for model in models.values()
        if model.architecture != "ensemble" and not model.get_option("teacher")
    ]
    sources = None
    if members and all(member.sources for member in members):
        sources = list(dict.fromkeys(name for member in members for name in member.sources or ()))
    listed_names = {*models, *(member.architecture for member in members)}
    return models | {
        name: ModelSettings(architecture=name, sources=sources, explain=False)
        for name in ENSEMBLE_BASELINES
        if name not in listed_names
    }
