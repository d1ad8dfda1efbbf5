# The demo: a simulated forest whose truth is known. It runs offline.
# `silvamap check` finds mistakes in seconds, and docs/settings.md lists every key.
# Paths count from this file's directory.

output: results
seed: 0

region:
  path: data/region.geojson   # or `like: some.tif`, or `bounds: [left, bottom, right, top]`
  crs: EPSG:32633
  resolution: 30              # metres

years: [2022, 2023]           # the seasons to map; adding one trains nothing

# To make a source real, change its provider to `stac` (no account needed) or `earthengine`,
# or to `files` with a `pattern`. The labels below then need to be real too.
sources:
  modis: {provider: simulated, product: mod13q1}
  s2: {provider: simulated, product: sentinel-2}
  s1: {provider: simulated, product: sentinel-1}
  terrain: {provider: simulated, product: dem}

labels:
  path: data/stands.geojson   # simulated stands; also Shapefile, GeoPackage, KML, CSV or a raster
  class_field: species
  year: 2022
  non_forest: non-forest      # so that lakes and fields do not become spruce
  max_per_class: 500

patch_size: 5

split:
  block_size: 900             # metres; whole blocks are held out
  ratios: [6, 2, 2]           # training, validation, test; or `folds: 5`

models:
  gds-mamba: {epochs: 8}
  mlp: {}
  lda: {}
  random-forest: {trees: 200}
  ensemble: {}                # a weighted mean of the others

map:
  model: best                 # chosen outside the test set; or a model's name

areas:
  zones: {path: data/zones.geojson, name_field: name}
  reference:                  # a probability sample turns mapped areas into estimates
    path: data/reference.csv
    class_field: species
    x: x
    y: y
    crs: EPSG:32633
    year: 2022
    design: simple

report:
  title: Tree species of a simulated forest
