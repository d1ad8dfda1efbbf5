"""Options of GDS-Mamba."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from silvamap.models.input_type import InputType
from silvamap.models.options.base import Ablations, NetworkOptions


@dataclass(frozen=True)
class GdsMambaSizes:
    """Layer sizes. Each field is also an option that overrides the preset."""

    stem_channels: int
    width: int
    spectral_tokens: int
    temporal_tokens: int
    spatial_tokens: int
    state_size: int
    anchors: int
    graph_width: int
    head_width: int


SIZE_PRESETS = {
    "small": GdsMambaSizes(32, 32, 8, 8, 16, 16, 128, 64, 128),
    "base": GdsMambaSizes(96, 112, 24, 12, 16, 16, 256, 192, 256),
}


@dataclass(frozen=True, kw_only=True)
class GdsMambaOptions(NetworkOptions):
    """Spectral, temporal and spatial Mamba branches over sparse tokens, and a graph stream."""

    reads = InputType.PATCH
    legacy_defaults: ClassVar[dict[str, Any]] = {"linear_skip": False}
    sample_budget: ClassVar[int] = 2_500

    learning_rate: float = 5e-3
    weight_decay: float = 0.3
    size: Literal["small", "base"] = "small"
    """At 23 dates × 6 bands, `small` has 0.16 M parameters and `base` the published 1.3 M."""
    backend: Literal["auto", "reference", "numba", "triton", "mamba-ssm"] = "auto"
    """The scan's implementation; `auto` is Triton on CUDA and numba on a CPU."""
    spatial: bool = True
    """Use the spatial branch."""
    spectral: bool = True
    """Use the spectral branch."""
    temporal: bool = True
    """Use the temporal branch."""
    graph: bool = True
    """Use the graph stream."""
    sparse: bool = True
    """Pass only the best-scoring tokens through Mamba, instead of all."""
    disentangle: bool = True
    """Encode dates separately in the stem; without it there is no spectral or temporal branch."""
    batch_graph: bool = False
    """Link the samples of a mini-batch, as published, instead of fixed anchors; it cannot map."""
    linear_skip: bool = True
    """Add a linear function of the centre pixel's whitened series to the logits; not published."""
    dropout: float = 0.1
    """The dropout probability of the head's hidden units."""
    stem_channels: int | None = None
    """Channels per date after the stem; by default from `size`."""
    width: int | None = None
    """The width of each branch's output and of the spatial tokens; by default from `size`."""
    spectral_tokens: int | None = None
    """Spectral tokens kept; by default from `size`."""
    temporal_tokens: int | None = None
    """Dates kept; by default from `size`."""
    spatial_tokens: int | None = None
    """Pixels of a patch kept, the centre included; by default from `size`."""
    state_size: int | None = None
    """The scan's states per channel; by default from `size`."""
    anchors: int | None = None
    """Training pixels that form the graph; by default from `size`."""
    graph_width: int | None = None
    """The width of the graph layers; by default from `size`."""
    head_width: int | None = None
    """The head's hidden units; by default from `size`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size not in SIZE_PRESETS:
            raise ValueError(f"size must be small or base, not {self.size}")
        self._require_positive(*(field.name for field in fields(GdsMambaSizes)))
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        if not (self.spatial or (self.disentangle and (self.spectral or self.temporal))):
            raise ValueError("spatial is off, so disentangle and spectral or temporal must be on")
        if self.batch_graph and not self.graph:
            raise ValueError("batch_graph needs graph to be on")

    @property
    def sizes(self) -> GdsMambaSizes:
        preset = vars(SIZE_PRESETS[self.size])
        return GdsMambaSizes(
            **{name: getattr(self, name) or value for name, value in preset.items()}
        )

    @property
    def can_map(self) -> bool:
        """With the mini-batch graph a pixel's class would depend on how the map is tiled."""
        return not self.batch_graph

    def list_ablations(self) -> Ablations:
        return {
            "no-spatial": {"spatial": False},
            "no-spectral": {"spectral": False},
            "no-temporal": {"temporal": False},
            "no-graph": {"graph": False, "batch_graph": False},
            "no-sparsity": {"sparse": False},
            "no-disentanglement": {"disentangle": False},
            "batch-graph": {"graph": True, "batch_graph": True},
        }
