"""Imagery from STAC APIs and static catalogues."""

from silvamap.sources.stac.provider import StacProvider

__all__ = ["StacProvider"]
