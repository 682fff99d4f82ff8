"""The demonstrations, by name."""

from ffn_lab.demos import approximation, collapse, coordinates, forward, regions, xor

RUNS = {
    "xor": xor.run,
    "collapse": collapse.run,
    "forward": forward.run,
    "regions": regions.run,
    "approximation": approximation.run,
    "coordinates": coordinates.run,
}
