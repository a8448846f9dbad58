"""One colour for each defence, in the plots and in MLflow."""

import colorsys

# Okabe and Ito's palette, which colour-blind readers can tell apart, with a grey that shows on black too.
COLOURS = ("#808080", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GOLDEN_TURN = 0.381966


def colour(index: int) -> str:
    """Past the palette, each hue lies far from the ones before it."""
    if index < len(COLOURS):
        return COLOURS[index]
    return _as_hex((0.08 + index * GOLDEN_TURN) % 1, (0.3, 0.45, 0.62)[index % 3], 0.7)


def shade(base: str, index: int) -> str:
    """The same hue: as it is for 0, and else at another lightness, within what shows on white and on black."""
    hue, lightness, saturation = colorsys.rgb_to_hls(*(byte / 255 for byte in bytes.fromhex(base[1:])))
    lightness = 0.3 + (lightness - 0.3 + 0.45 * index * GOLDEN_TURN) % 0.45
    return _as_hex(hue, lightness, saturation) if index else base


def _as_hex(hue: float, lightness: float, saturation: float) -> str:
    return "#" + "".join(f"{round(255 * share):02X}" for share in colorsys.hls_to_rgb(hue, lightness, saturation))
