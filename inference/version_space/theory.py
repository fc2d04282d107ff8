"""A perceptron's learning curves at large d (Opper and Haussler, 1991), with α = p / d."""

import math

from scipy import integrate, optimize, special, stats


def overlap(alpha: float) -> float:
    """R, a draw's cosine with the teacher: R / √(1 − R) = (α/π) ∫ Dt e^(−Rt²/2) / H(√R t)."""

    def excess(r: float) -> float:
        def integrand(t: float) -> float:
            return math.exp(-(1 + r) * t * t / 2 - special.log_ndtr(-math.sqrt(r) * t))

        mean = integrate.quad(integrand, -12, 12)[0] / math.sqrt(2 * math.pi)
        return r - math.sqrt(1 - r) * alpha / math.pi * mean

    return optimize.brentq(excess, 0, 1, xtol=1e-15)


def generalisation_error(alpha: float, members: int | None) -> float:
    """Of the majority of this many draws: 1 is Gibbs, and None is the whole space, Bayes."""
    r = overlap(alpha)
    if members is None:
        return math.acos(math.sqrt(r)) / math.pi
    if members == 1:
        return math.acos(r) / math.pi
    slope = math.sqrt(r / (1 - r))
    odd = members - 1 + members % 2  # a tie is right half the time, so 2k do as well as 2k − 1

    def integrand(t: float) -> float:
        u = special.ndtr(-t * slope)
        return 2 * math.exp(-t * t / 2) * u * stats.binom.sf(odd // 2, odd, 1 - u)

    reach = 12 / max(slope, 1)
    return integrate.quad(integrand, -reach, reach, points=[0])[0] / math.sqrt(2 * math.pi)
