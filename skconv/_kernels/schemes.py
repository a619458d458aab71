"""Fast correlation along one axis, as three linear maps around an elementwise product.

With X = transform_pixels(x) and W = transform_weights(w), transform_products(X * W)[i] is the sum
over k of w[k] * x[i + k].

A tile applies one scheme along its rows and another along its columns. The maps work on lists of
anything that adds and multiplies: floats in a test, SIMD vectors in a codelet.
"""

import dataclasses
import math
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Scheme:
    """Correlates `size` pixels with `patch` weights."""

    size: int
    patch: int

    @property
    def step(self) -> int:
        """Outputs per tile."""
        return self.size - self.patch + 1

    @property
    def points(self) -> int:
        """Products per tile."""
        return self.size

    def get_line_points(self, k: Any) -> list[Any]:
        """Return the input points of the k-th `apply_first_pass`: here, column k of a tile."""
        return [k * self.size + i for i in range(self.size)]


class Winograd(Scheme):
    """Polynomial evaluation at real points: the fewest products, but accurate up to size 6 only."""

    def _build_vandermonde(self, count: int) -> Any:
        # Points that are evenly spaced in angle minimise rounding error. They come in pairs +p, -p.
        # The unpaired ones are 0 and infinity, which selects the leading coefficient.
        pairs = np.tan(np.pi * np.arange(1, (self.size + 1) // 2) / self.size)
        powers = np.vander([*np.outer(pairs, [1, -1]).ravel(), 0], count, increasing=True)
        return np.vstack([powers, np.eye(count)[-1]])[: self.size]

    def _combine_pairs(self, x: list[Any]) -> list[Any]:
        """Replace the values at +p and -p by their sum and difference, which halves the work."""
        mixed = list(x)
        for i in range(0, self.size - 2, 2):
            mixed[i : i + 2] = x[i] + x[i + 1], x[i] - x[i + 1]
        return mixed

    def _apply_matrix(self, matrix: Any, x: list[Any], *, to_points: bool) -> list[Any]:
        unmix = np.linalg.inv(self._combine_pairs(list(np.eye(self.size))))
        if to_points:
            matrix = unmix @ matrix
        else:
            matrix, x = matrix @ unmix, self._combine_pairs(x)
        y = [sum(v * c for v, c in zip(x, row, strict=True)) for row in matrix.round(12).tolist()]
        return self._combine_pairs(y) if to_points else y

    def transform_pixels(self, x: list[Any]) -> list[Any]:
        return self._apply_matrix(
            np.linalg.inv(self._build_vandermonde(self.size)).T, x, to_points=True
        )

    def transform_weights(self, w: list[Any]) -> list[Any]:
        return self._apply_matrix(self._build_vandermonde(self.patch), w, to_points=True)

    def transform_products(self, products: list[Any]) -> list[Any]:
        return self._apply_matrix(self._build_vandermonde(self.step).T, products, to_points=False)

    apply_first_pass = transform_products  # the inverse has a single pass


@dataclasses.dataclass(frozen=True)
class Complex:
    """A complex number whose parts are in separate registers, which avoids shuffles."""

    real: Any = 0
    imag: Any = 0

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def multiply_by(self, real: float, imag: float = 0) -> Complex:
        real, imag = round(real, 14), round(imag, 14)  # makes the factors 0, 1 and -1 exact
        return Complex(self.real * real - self.imag * imag, self.imag * real + self.real * imag)


def _compute_twiddle(fraction: float) -> tuple[float, float]:
    return math.cos(math.tau * fraction), math.sin(math.tau * fraction)


def _compute_prime_dft(x: list[Complex]) -> list[Complex]:
    n = len(x)
    if n == 2:
        return [x[0] + x[1], x[0] - x[1]]
    pairs = [(k, x[k] + x[-k], x[k] - x[-k]) for k in range(1, n // 2 + 1)]
    y = [sum((total for _, total, _ in pairs), x[0])] * n
    for j in range(1, n // 2 + 1):
        even, odd = x[0], Complex()
        for k, total, difference in pairs:
            cosine, sine = _compute_twiddle(j * k / n)
            even, odd = even + total.multiply_by(cosine), odd + difference.multiply_by(0, sine)
        y[j], y[-j] = even + odd, even - odd
    return y


def _choose_radix(n: int) -> int:
    """Return a divisor near sqrt(n): two passes of that size spill the fewest registers."""
    divisors = [r for r in range(1, math.isqrt(n) + 1) if n % r == 0]
    return max(divisors, key=lambda r: (r > 1 and n <= 3 * r * r and math.gcd(r, n // r) == 1, r))


def _get_line_indices(n: int, k: Any) -> list[Any]:
    """Return the input indices of the first pass's k-th line: Good's mapping if coprime."""
    radix = _choose_radix(n)
    spacing = radix if math.gcd(radix, n // radix) == 1 else 1
    return [(k * spacing + start) % n for start in range(0, n, n // radix)]


def compute_dft(x: list[Complex], *, real_output: bool = False) -> list[Complex]:
    """Return y[j] = sum over k of x[k] exp(2 pi i j k / n), by the Cooley-Tukey algorithm.

    With `real_output`, only the real parts are valid. For those, x[k] is equivalent to its
    conjugate at -k, so half of the first pass is folded into the other half and becomes zero.
    """
    n = len(x)
    lines = [_get_line_indices(n, k) for k in range(n // _choose_radix(n))]
    if real_output:
        x = _fold_conjugates(x, [i for line in lines for i in line])
    if len(lines) == n:
        return _compute_prime_dft(x)
    return _apply_second_pass(
        [y for line in lines for y in compute_dft([x[i] for i in line])], real_output
    )


def _apply_second_pass(first: list[Complex], real_output: bool = False) -> list[Complex]:
    n, radix, y = len(first), _choose_radix(len(first)), list(first)
    coprime = math.gcd(radix, n // radix) == 1  # Good's mapping needs no twiddle factors
    for j in range(radix):
        line = enumerate(first[j::radix])
        twiddled = [
            value.multiply_by(*_compute_twiddle(0 if coprime else j * k / n)) for k, value in line
        ]
        second = compute_dft(twiddled, real_output=real_output)
        y[j::radix] = [second[i % len(second)] for i in range(j, n, radix)] if coprime else second
    return y


def _fold_conjugates(x: list[Complex], order: list[int]) -> list[Complex]:
    """Add the conjugate of the later of x[k] and x[-k] in `order` to the earlier, and zero it."""
    folded = list(x)
    for k in order:
        mirror = -k % len(x)
        if order.index(k) < order.index(mirror):
            folded[k], folded[mirror] = x[k] + Complex(x[mirror].real, -x[mirror].imag), Complex()
    return folded


class Fourier(Scheme):
    """The FFT between complex lines, each held as its real parts and then its imaginary ones."""

    def _compute_spectrum(self, x: list[Any], direction: int) -> list[Any]:
        line = self._pad_line(self._unpack_complex(x))
        return self._pack_complex(compute_dft([line[direction * k] for k in range(self.size)]))

    def _pad_line(self, line: list[Complex]) -> list[Complex]:
        return line + [Complex()] * (self.size - len(line))

    def _unpack_complex(self, x: list[Any]) -> list[Complex]:
        return list(map(Complex, x[: len(x) // 2], x[len(x) // 2 :], strict=True))

    def _pack_complex(self, line: list[Complex]) -> list[Any]:
        return [value.real for value in line] + [value.imag for value in line]

    def transform_pixels(self, x: list[Any]) -> list[Any]:
        return self._compute_spectrum(x, -1)

    def transform_weights(self, w: list[Any]) -> list[Any]:
        return self._compute_spectrum([value * (1 / self.size) for value in w], 1)

    def transform_products(self, products: list[Any]) -> list[Any]:
        return self._pack_complex(compute_dft(self._unpack_complex(products))[: self.step])

    def get_line_points(self, k: Any) -> list[Any]:
        return _get_line_indices(self.size, k)

    def apply_first_pass(self, products: list[Any]) -> list[Any]:
        """Apply the first pass of `transform_products` to the points of one line."""
        return self._pack_complex(compute_dft(self._unpack_complex(products)))

    def apply_second_pass(self, lines: list[Any]) -> list[Any]:
        """Finish `transform_products`, from the concatenated first passes of all lines."""
        return self._pack_complex(_apply_second_pass(self._unpack_complex(lines))[: self.step])

    def transform_real_products(self, products: list[Any]) -> list[Any]:
        """Return outputs that are known to be real, from the first half of the products."""
        half = self._unpack_complex(products)[: self.size // 2 + 1]
        return self._invert_half_spectrum(
            [half[0], *(value.multiply_by(2) for value in half[1:-1]), half[-1]]
        )

    def _invert_half_spectrum(self, half: list[Complex]) -> list[Any]:
        line = self._pad_line([Complex(half[0].real), *half[1:-1], Complex(half[-1].real)])
        return [value.real for value in compute_dft(line, real_output=True)[: self.step]]


class RealFourier(Fourier):
    """The FFT between a real line and half of its spectrum, with interleaved complex parts."""

    @property
    def points(self) -> int:
        return self.size // 2 + 1

    def _unpack_complex(self, x: list[Any]) -> list[Complex]:
        return list(map(Complex, x))

    def _pack_complex(self, line: list[Complex]) -> list[Any]:
        return [part for value in line[: self.points] for part in (value.real, value.imag)]

    def transform_weights(self, w: list[Any]) -> list[Any]:
        """Double each point except the first and the last, to account for its conjugate."""
        x = self._compute_spectrum([value * (2 / self.size) for value in w], 1)
        return [x[0] * 0.5, 0, *x[2:-2], x[-2] * 0.5, 0]

    def transform_products(self, products: list[Any]) -> list[Any]:
        return self._invert_half_spectrum(
            list(map(Complex, products[::2], products[1::2], strict=True))
        )
