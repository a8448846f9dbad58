"""Are the NTK features of large eigenvalue the robust ones? Section 4.1 of Singh et al., arXiv 2307.11672v1.

The network is f(x) = w.x / d, so its exact NTK is x.x' / d^2 whatever w is. Feature i is
f_i(x) = NTK(x, X) v_i v_i'Y / lambda_i, which is linear in x, so the worst perturbation has a closed form.
The paper gives neither the norm nor the targets Y. The norm here is L2, and two natural choices of Y are tried.

Writes the paper's Figure 2, plots 3 and 4, as ntk-features.png and ntk-features.pdf.
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import spearmanr

DIMENSIONS = 100
SAMPLES = 1000
STRENGTHS = (0.01, 0.05, 0.1)
TEACHERS = 200


def main() -> None:
    generator = np.random.default_rng(0)
    inputs = generator.standard_normal((SAMPLES, DIMENSIONS))
    inputs[:, 0] *= np.sqrt(1 + np.sqrt(DIMENSIONS / SAMPLES))
    values, vectors = np.linalg.eigh(inputs @ inputs.T / DIMENSIONS**2)
    # The kernel has rank d: the other eigenvalues are zero, and give no feature.
    values = values[-DIMENSIONS:]
    vectors = vectors[:, -DIMENSIONS:]
    slopes = np.linalg.norm(inputs.T @ vectors / DIMENSIONS**2, axis=0) / values
    outputs = inputs @ generator.standard_normal((DIMENSIONS, TEACHERS)) / DIMENSIONS
    targets = {"the network's own outputs": outputs, "random labels": generator.choice([-1, 1], outputs.shape)}

    figure = Figure((11, 3.2), layout="constrained")
    *panels, spectrum = figure.subplots(1, len(targets) + 1)
    for axes, (name, labels) in zip(panels, targets.items(), strict=True):
        # The mean over many draws of Y, as one draw's v_i'Y is mostly noise.
        sensitivity = slopes * np.abs(vectors.T @ labels).mean(1)
        for strength in STRENGTHS:
            axes.plot(values, strength * sensitivity, ".", label=f"perturbation {strength}")
        axes.set(title=f"Y: {name}", xlabel="Eigenvalue", ylabel="Largest change in the feature", yscale="log")
        correlation, p = spearmanr(values, sensitivity)
        finding = "falls" if correlation < 0 and p < 0.01 else "does not fall"
        print(f"Y = {name}: the change {finding} as the eigenvalue grows (Spearman {correlation:+.2f}, p = {p:.2g}).")
    panels[0].legend()
    spectrum.plot(values)
    spectrum.set(title="NTK spectrum", xlabel="Feature, ascending", ylabel="Eigenvalue")
    for kind in ("png", "pdf"):
        figure.savefig(f"ntk-features.{kind}")


if __name__ == "__main__":
    main()
