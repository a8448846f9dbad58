"""One colour for each defence, in the plots and in MLflow."""

import colorsys

PALETTE = ("#808080", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
"""Okabe and Ito's colours, which colour-blind readers can tell apart, with a grey that shows on black too."""
_GOLDEN_TURN = 0.381966
"""The golden angle as a share of a circle. Steps of this size keep landing far from all the earlier ones."""


def colour(index: int) -> str:
    """The colour of the `index`-th defence, as "#RRGGBB". Past the palette, each hue lies far from those before it."""
    if index < len(PALETTE):
        return PALETTE[index]
    # Hues step round the circle by the golden angle, from orange (0.08), and three lightnesses take turns to set close
    # hues apart.
    hue = (0.08 + index * _GOLDEN_TURN) % 1
    lightness = (0.3, 0.45, 0.62)[index % 3]
    return _as_hex(hue, lightness, saturation=0.7)


def shade(base: str, index: int, darkest: float = 0.3, lightness_range: float = 0.45) -> str:
    """The `index`-th shade of a colour: `base` itself for 0, and else its hue at another lightness.

    MLflow's charts use shades to tell apart one defence's runs under different settings.

    Args:
        base: The colour, as "#RRGGBB".
        index: Which shade.
        darkest: The lowest lightness that still shows on black.
        lightness_range: How much lighter than that a shade may be, and still show on white.
    """
    if index == 0:
        return base
    red, green, blue = (byte / 255 for byte in bytes.fromhex(base[1:]))
    hue, lightness, saturation = colorsys.rgb_to_hls(red, green, blue)
    # Steps of the golden angle's share, wrapped within the range, keep each shade far from the earlier ones.
    offset = (lightness - darkest + lightness_range * index * _GOLDEN_TURN) % lightness_range
    return _as_hex(hue, darkest + offset, saturation)


def _as_hex(hue: float, lightness: float, saturation: float) -> str:
    """Converts an HLS colour, each part between 0 and 1, to the "#RRGGBB" that Matplotlib and MLflow take."""
    return "#" + "".join(f"{round(255 * share):02X}" for share in colorsys.hls_to_rgb(hue, lightness, saturation))
