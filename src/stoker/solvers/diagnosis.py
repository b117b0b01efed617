"""Names the mistake that accounts for the measured slopes, and says what to change."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stoker.solvers.arrays import Array, Shape
from stoker.solvers.differences import SURE, Slopes, rms

Cause = Literal[
    "sign", "scale", "zero", "order", "entries", "hessian", "non-finite", "stateful", "unknown"
]

_FEW = 16
"""Up to this many entries, each one is measured."""
_MOST_LOCATED = 10


class Finding(NamedTuple):
    cause: Cause
    text: str
    indices: Sequence[int] = ()


def entry_name(index: int, shape: Shape) -> str:
    return str([int(each) for each in np.unravel_index(index, shape or (1,))])


def diagnose(at: Slopes) -> Finding | None:
    """What is wrong with the gradient at this point, if anything is."""
    at.review()
    if at.misfit() > at.tolerance:
        return _zero(at) or _factor(at) or _order(at) or _entries(at, is_sure=True)
    if at.blur > 0.03:  # Along the gradient's own signs all entries add up, clear of the noise.
        uphill = at.scale * np.sign(at.gradient)
        (slope, doubt), claimed = at.slope_and_doubt(uphill), float(uphill @ at.gradient)
        is_off = abs(slope - claimed) > 2 * (SURE * at.error + doubt) + 5 * at.rtol * claimed
        return _wrong_factor(at, slope / claimed, at.error / claimed) if is_off else None
    # Far below what the whole gradient is allowed, one entry can still be wrong.
    least = SURE * at.error + 0.05 * at.rtol * rms(at.slopes) / math.sqrt(len(at.free))
    misfits = np.abs(at.misfits(at.gradient))  # One entry's are alike in every direction.
    is_clear = at.misfit() > least and misfits.max() < 2 * misfits.min() + 2 * at.error
    is_clear |= at.misfit() > max(least, 5 * SURE * at.error)
    return _entries(at, is_sure=False) if is_clear and _is_concentrated(at) else None


def _explains(at: Slopes, gradient: Array) -> bool:
    return at.misfit(gradient) <= min(SURE * at.error + at.rtol * rms(at.slopes), 0.3 * at.misfit())


def _zero(at: Slopes) -> Finding | None:
    if at.gradient[at.free].any():
        return None
    if at.function.has_graph:
        return Finding(
            "zero",
            "The gradient is zero everywhere, but the value changes. See that the gradient's array "
            "is filled in and returned, and that it is not of an integer type.",
        )
    return Finding(
        "zero",
        "No gradient reaches x, but the value depends on it. Look for detach(), item(), numpy() or "
        "torch.tensor(...) between x and the result, or a backward that returns None. Wrap NumPy "
        "code in differentiable().",
    )


def _factor(at: Slopes) -> Finding | None:
    along = at.directions @ at.gradient / at.claimed
    ratio = float(along @ at.slopes / (along @ along)) / at.claimed
    is_fit = _explains(at, ratio * at.gradient)
    return _wrong_factor(at, ratio, at.error / at.claimed) if is_fit else None


def _wrong_factor(at: Slopes, ratio: float, error: float) -> Finding:
    """`ratio` is of the measured slope to the claimed one."""
    if abs(ratio) <= error:
        return Finding(
            "unknown",
            "The value does not change with x, but the gradient is not zero. See that the function "
            "uses its argument, and does not round it or return a stored result.",
        )
    if abs(ratio + 1) < 0.01 + SURE * error:
        return Finding("sign", "The gradient has the wrong sign. Negate it.")
    count, factor = len(at.gradient), f"{1 / ratio:.{4 if error < 1e-5 * abs(ratio) else 3}g}"
    hint = "Look for a constant or a change of units that only one of the two applies."
    if count > 2 and abs(abs(math.log(abs(ratio))) - math.log(count)) < 0.01:
        hint = f"x has {count} entries: one of the two takes a mean where the other takes a sum."
    text = f"The gradient is {factor} times what the value's changes imply. Divide it by {factor}."
    return Finding("scale", f"{text} {hint}")


def _rearrangements(gradient: Array, shape: Shape) -> Iterator[tuple[Array, str]]:
    yield gradient[::-1], "reversed. Return gradient.ravel()[::-1]"
    count = len(gradient)
    grids = [(rows, count // rows) for rows in range(2, count // 2 + 1) if not count % rows]
    for grid in grids:
        fix = f"gradient.reshape{grid}.T.ravel()"
        yield gradient.reshape(grid).T, f"transposed, as between C and Fortran order. Return {fix}"
    for axes in itertools.permutations(range(len(shape))) if 2 < len(shape) <= 5 else ():
        stored = tuple(shape[axes.index(axis)] for axis in range(len(shape)))
        fix = f"gradient.reshape{stored}.transpose{axes}"
        yield gradient.reshape(stored).transpose(axes), f"permuted by axis. Return {fix}"
    for form in [shape] if len(shape) > 1 else grids:
        for axis in range(len(form)):
            fix = f"np.flip(gradient.reshape{form}, {axis}).ravel()"
            yield np.flip(gradient.reshape(form), axis), f"flipped along an axis. Return {fix}"
    for shift in (1, -1):
        yield np.roll(gradient, shift), f"shifted by one. Return np.roll(gradient, {shift})"


def _order(at: Slopes) -> Finding | None:
    options = _rearrangements(at.gradient, at.function.shape)
    gradient, how = min(options, key=lambda option: at.misfit(option[0].ravel()))
    text = f"The gradient has the right numbers, but they are {how}."
    return Finding("order", text) if _explains(at, gradient.ravel()) else None


def _part(direction: Array, entries: ArrayLike) -> Array:
    return np.where(np.isin(np.arange(len(direction)), entries), direction, 0)


def _is_concentrated(at: Slopes) -> bool:
    """Whether the misfit comes from a few entries: a small sample then has none of it, or all."""
    sample = _part(at.worst, at.rng.choice(at.free, max(len(at.free) // 50, 4)))
    misfit = abs(at.slope(sample) - sample @ at.gradient)
    return len(at.free) < 64 or not 3 * at.error + 0.003 * at.misfit() < misfit < 0.6 * at.misfit()


def _bisect(at: Slopes, gradient: Array) -> int:
    """An entry that accounts for much of the misfit. Each halving takes two evaluations."""
    row = np.abs(at.misfits(gradient)).argmax()
    misfit, entries = at.misfits(gradient)[row], at.free
    while len(entries) > 1:
        left, right = np.array_split(entries, 2)
        part = _part(at.directions[row], left)
        share = at.slope(part) - part @ gradient
        is_left = abs(share) >= abs(misfit - share)
        entries, misfit = (left, share) if is_left else (right, misfit - share)
    return int(entries[0])


def _entries(at: Slopes, is_sure: bool) -> Finding | None:
    """Look for wrong entries. `is_sure` says that the gradient is wrong even if none is found."""
    mended, wrong, is_few = at.gradient.copy(), list[int](), len(at.free) <= _FEW

    def is_wrong(index: int) -> bool:
        """Beside its own size, or, unless the others are exact, a typical entry's."""
        scale, alone = at.scale[index], at.gradient.copy()
        slope, doubt = at.slope_and_doubt(_part(at.scale, [index]))
        alone[index], typical = slope / scale, rms(at.slopes) / math.sqrt(len(at.free))
        size = max(abs(slope), typical * (at.misfit(alone) > 0.01 * at.misfit()))
        if abs(slope - mended[index] * scale) <= 3 * at.rtol * size + 1.5 * doubt + SURE * at.error:
            return False
        mended[index] = alone[index]
        wrong.append(index)
        return True

    def is_mended() -> bool:
        return at.misfit(mended) <= SURE * at.error * math.sqrt(1 + len(wrong)) + 1e-4 * at.misfit()

    is_widespread = is_few and sum(map(is_wrong, at.free.tolist())) > max(len(at.free) / 2, 2)
    while not (is_few or is_widespread or len(wrong) >= _MOST_LOCATED or (wrong and is_mended())):
        is_new = is_wrong(_bisect(at, mended))
        if len(wrong) <= 1 and not is_mended() and (is_new or is_sure):
            is_widespread = sum(map(is_wrong, at.rng.choice(at.free, 8, False).tolist())) >= 5
        if not is_new:
            break

    wrong, where = sorted(set(wrong)), "" if at.is_at_x else " at a point near x"
    lines = [
        f"\n  {entry_name(index, at.function.shape)} is {at.gradient[index]:.4g}{where}, but "
        f"measures {mended[index]:.4g}"
        for index in wrong
    ]
    size, slack = len(mended), SURE * at.error / at.scale[at.free].min()
    is_shuffle = np.allclose(np.sort(mended), np.sort(at.gradient), at.rtol, slack)
    if is_few and len(wrong) > 1 and is_shuffle:
        text = "The gradient has the right numbers in the wrong places. Check its indexing."
        return Finding("order", text + "".join(lines), wrong)
    if wrong and not is_widespread:
        is_all = is_few or is_mended() or (len(wrong) < _MOST_LOCATED and _explains(at, mended))
        text = (
            f"The gradient is wrong in {'at least ' * (not is_all)}{len(wrong)} of its {size} "
            "entries. Check the code that fills them in: a boundary, a branch, the range of a loop."
        )
        return Finding("entries", text + "".join(lines), wrong)
    text = (
        f"The gradient is off by about {float(f'{100 * at.misfit() / rms(at.slopes):.2g}'):g}%, "
        "and no sign, factor, order or few entries account for it. Look for a missing term or link "
        "of the chain rule, a filter applied to the gradient alone, or a solver's loose tolerance."
    )
    if at.function.weights.size > 1:
        text += " For an array-valued function, see that the Jacobian is not transposed."
    return Finding("unknown", text + "".join(lines[:3])) if wrong or is_sure else None
