"""One colour for each defence, in the plots and in MLflow."""

import colorsys

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#000000", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GOLDEN_TURN = 0.381966


def colour(index: int) -> str:
    """Past the palette, each hue lies far from the ones before it."""
    if index < len(COLOURS):
        return COLOURS[index]
    shares = colorsys.hls_to_rgb((0.08 + index * GOLDEN_TURN) % 1, (0.3, 0.45, 0.62)[index % 3], 0.7)
    return "#" + "".join(f"{round(255 * share):02X}" for share in shares)
