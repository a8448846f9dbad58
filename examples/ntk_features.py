"""Are the NTK features of large eigenvalue the robust ones? Section 4.1 of Singh et al., arXiv 2307.11672v1.

The network is f(x) = w.x / d, so its exact NTK is x.x' / d^2 whatever w is. Feature i is
f_i(x) = NTK(x, X) v_i v_i'Y / lambda_i, which is linear in x, so the worst perturbation has a closed form.
The paper gives neither the norm nor the targets Y. The norm here is L2, and two natural choices of Y are tried.

Writes the paper's Figure 2, plots 3 and 4, as ntk-features.png and ntk-features.pdf.
"""

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.stats import spearmanr

Array = NDArray[np.float64]


def feature_sensitivities(
    dimensions: int = 100, samples: int = 1000, target_draws: int = 200
) -> tuple[Array, dict[str, Array]]:
    """How far a perturbation of unit L2 length can move each NTK feature of a linear network on Gaussian inputs.

    Feature i is NTK(x, X) v_i v_i'Y / lambda_i, for the training inputs X, their targets Y, and the kernel's eigenpair
    (lambda_i, v_i). This tests the claim that the features of large eigenvalue are the robust ones.

    Args:
        dimensions: The dimension d of the inputs.
        samples: The number of training inputs.
        target_draws: How many draws of the targets Y to average over, as one draw's v_i'Y is mostly noise.

    Returns:
        The NTK's eigenvalues, ascending, and for each choice of Y the largest change in each eigenvalue's feature.
    """
    generator = np.random.default_rng(0)
    inputs = generator.standard_normal((samples, dimensions))
    inputs[:, 0] *= np.sqrt(1 + np.sqrt(dimensions / samples))  # a spiked covariance
    eigenvalues, eigenvectors = np.linalg.eigh(inputs @ inputs.T / dimensions**2)
    # The kernel has rank d: the other eigenvalues are zero, and give no feature.
    eigenvalues = eigenvalues[-dimensions:]
    eigenvectors = eigenvectors[:, -dimensions:]
    # The length of each feature's gradient in x, but for its factor v_i'Y.
    slopes = np.linalg.norm(inputs.T @ eigenvectors / dimensions**2, axis=0) / eigenvalues

    # The outputs of the network f(x) = w.x / d, for `target_draws` random weight vectors w.
    outputs = inputs @ generator.standard_normal((dimensions, target_draws)) / dimensions
    choices = {"the network's own outputs": outputs, "random labels": generator.choice([-1, 1], outputs.shape)}
    sensitivities = {name: slopes * np.abs(eigenvectors.T @ targets).mean(1) for name, targets in choices.items()}
    return eigenvalues, sensitivities


def plot(eigenvalues: Array, sensitivities: dict[str, Array], radii: tuple[float, ...] = (0.01, 0.05, 0.1)) -> Figure:
    """Plots each NTK feature's largest change at these L2 `radii` against its eigenvalue, and then the spectrum."""
    figure = Figure((11, 3.2), layout="constrained")
    *panels, spectrum = figure.subplots(1, len(sensitivities) + 1)
    for axes, (name, sensitivity) in zip(panels, sensitivities.items(), strict=True):
        for radius in radii:
            axes.plot(eigenvalues, radius * sensitivity, ".", label=f"perturbation {radius}")
        axes.set(title=f"Y: {name}", xlabel="Eigenvalue", ylabel="Largest change in the feature", yscale="log")
    panels[0].legend()
    spectrum.plot(eigenvalues)
    spectrum.set(title="NTK spectrum", xlabel="Feature, ascending", ylabel="Eigenvalue")
    return figure


def main() -> None:
    """Prints whether NTK features of larger eigenvalue change less under a perturbation, and saves the figure."""
    eigenvalues, sensitivities = feature_sensitivities()
    for name, sensitivity in sensitivities.items():
        correlation, p = spearmanr(eigenvalues, sensitivity)
        finding = "falls" if correlation < 0 and p < 0.01 else "does not fall"
        print(f"Y = {name}: the change {finding} as the eigenvalue grows (Spearman {correlation:+.2f}, p = {p:.2g}).")
    figure = plot(eigenvalues, sensitivities)
    for suffix in ("png", "pdf"):
        figure.savefig(f"ntk-features.{suffix}")


if __name__ == "__main__":
    main()
