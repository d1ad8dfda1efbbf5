"""Imagery from Google Earth Engine."""

from silvamap.sources.earthengine.provider import EarthEngineProvider

__all__ = ["EarthEngineProvider"]
