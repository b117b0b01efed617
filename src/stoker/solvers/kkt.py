"""The KKT matrix of a batch, and its sparse factorization for one active set.

The matrix has a block `[[H, Jᵀ], [J, 0]]` for each member. Its unknowns are the changes in the
variables that are not on a bound, and in the multipliers of the active constraints.
"""

from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from stoker.solvers.arrays import Array, Mask
from stoker.solvers.sparsity import Pattern

_SHIFT = 1e-12
"""Added to a singular matrix, once it is scaled. What is smaller counts as zero there."""


def kkt_matrix(hessian: tuple[Pattern, Array] | None, jacobian: tuple[Pattern, Array]) -> Any:
    """With no Hessian the identity stands in, which still shows constraints that are dependent."""
    (pattern, slopes), (height, width) = jacobian, jacobian[0].shape
    everything, members = np.arange(width + height), len(slopes)
    diagonal = np.broadcast_to((everything < width) * (hessian is None), (members, len(everything)))
    parts = [
        (everything, everything, diagonal),
        (pattern.rows + width, pattern.columns, slopes),
        (pattern.columns, pattern.rows + width, slopes),
        *([(hessian[0].rows, hessian[0].columns, hessian[1])] if hessian else []),
    ]
    rows, columns, values = (np.concatenate(each, -1) for each in zip(*parts, strict=True))
    offsets = len(everything) * np.arange(members)[:, None]
    entries = values.ravel(), ((rows + offsets).ravel(), (columns + offsets).ravel())
    return scipy.sparse.csc_matrix(entries, (diagonal.size,) * 2, np.float64)


class Factorization:
    """Solves for the unknowns, and gives zero for the others. `size` is the number of variables.

    A member counts as singular only if LU fails on it, so a large condition number loses nothing.
    A singular member's answer ignores the matrix's null space.
    """

    def __init__(self, matrix: Any, is_unknown: Mask, size: int) -> None:
        members, count = self._shape = is_unknown.shape
        columns = np.repeat(np.arange(is_unknown.size), np.diff(matrix.indptr))
        self._scale = _equilibrate(matrix, columns, is_unknown, size)
        self._matrix = matrix.copy()
        self._matrix.data *= self._scale[matrix.indices] * self._scale[columns]
        # With no zero on the diagonal, SuperLU always has a row to pivot on.
        self._matrix.data[matrix.indices == columns] += np.where(is_unknown.ravel(), 1e-100, 1)
        self._matrix.eliminate_zeros()
        self._signs = (is_unknown * np.where(np.arange(count) < size, 1.0, -1.0)).ravel()
        self._shift, self._lu = np.zeros(is_unknown.size), _try_lu(self._matrix)
        self.condition = _condition(self._lu, self._matrix, members)
        """An estimate for each member. It is infinite if LU fails."""
        if self._lu is None and members > 1:
            spans = (slice(first, first + count) for first in range(0, is_unknown.size, count))
            blocks = (self._matrix[span, span] for span in spans)
            alone = np.concatenate([_condition(_try_lu(each), each, 1) for each in blocks])
            self.condition = alone if np.isinf(alone).any() else self.condition
        self.is_singular = np.isinf(self.condition)
        if self.is_singular.any():
            self._shift = _SHIFT * self._signs * self.is_singular.repeat(count)
            self._lu = splu(self._matrix + scipy.sparse.diags(self._shift, format="csc"))

    def solve(self, side: Array) -> Array:
        wanted, answer = self._scale * side.ravel(), np.zeros(side.size)
        passes = 4 if self.is_singular.any() else 0
        for _ in range(2 + passes // 2):  # Iterative refinement
            residual = wanted - self._matrix @ answer
            for _ in range(passes):  # The shift times the inverse projects onto the null space.
                residual -= self._shift * self._lu.solve(residual)
            answer += self._lu.solve(residual)
        return (self._scale * answer).reshape(side.shape)

    def null_vector(self) -> Array:
        """A random vector in each member's null space. Entries that take no part in it are zero."""
        vector = np.random.default_rng(0).normal(size=len(self._shift))
        for _ in range(6):
            vector = self._lu.solve(self._shift * vector)
        sizes = np.abs(vector).reshape(self._shape)
        is_part = sizes > 1e-6 * sizes.max(1, keepdims=True).clip(1e-3)
        return np.where(is_part, (self._scale * vector).reshape(self._shape), 0)

    def curves_down(self) -> Mask:
        """Whether a member has negative curvature along its active limits.

        Without pivoting, the signs of U's diagonal are those of the eigenvalues (Sylvester's law).
        At a minimum, only the constraints give negative ones.
        """
        shift = scipy.sparse.diags(np.where(self._signs < 0, -1e-8, 1e-6), format="csc")
        lu = _try_lu(self._matrix + shift, diag_pivot_thresh=0, options={"SymmetricMode": True})
        if lu is None or (lu.perm_r != lu.perm_c).any():
            return np.zeros(self._shape[0], bool)
        negatives = (lu.U.diagonal()[lu.perm_c] < 0).reshape(self._shape).sum(1)
        return np.asarray(negatives > (self._signs < 0).reshape(self._shape).sum(1))


def _equilibrate(matrix: Any, columns: Any, is_unknown: Mask, size: int) -> Array:
    """Scales that bring the unknowns to unit curvature, and then constraints to unit gradients."""
    curvature = (np.abs(matrix.diagonal()).reshape(is_unknown.shape) * is_unknown)[:, :size]
    largest = curvature.max(1, keepdims=True)
    curvature = np.where(curvature > 0, curvature, np.where(largest > 0, largest, 1))
    scale = np.zeros(is_unknown.shape)
    scale[:, :size] = is_unknown[:, :size] * curvature**-0.5
    # By the sum, which makes a dense row's entries small. As pivots they would fill the factors.
    lengths = np.bincount(columns, np.abs(matrix.data) * scale.ravel()[matrix.indices])
    lengths = lengths.reshape(scale.shape)[:, size:]
    scale[:, size:] = is_unknown[:, size:] / np.where(lengths > 0, lengths, 1)
    return scale.ravel()


def _try_lu(matrix: Any, **options: Any) -> Any:
    try:
        return splu(matrix, **options)
    except RuntimeError:  # Exactly singular
        return None


def _condition(lu: Any, matrix: Any, members: int) -> Array:
    """How large random right-hand sides grow, unless a step of refinement changes them by much."""
    if lu is None:
        return np.full(members, np.inf)
    sides = np.random.default_rng(0).normal(size=(matrix.shape[0], 3))
    answers = lu.solve(sides)
    changes = lu.solve(sides - matrix @ answers)
    change, size = (np.abs(each).reshape(members, -1, 3).max(1) for each in (changes, answers))
    return np.where(((change < 0.02 * size) & (size < 1e60)).all(1), size.max(1), np.inf)
