"""Where a gradient check looks, on which scales, and in which order."""

import contextlib
from dataclasses import dataclass

import numpy as np
import torch

from stoker.solvers.arrays import Array, Mask, to_array
from stoker.solvers.checked_function import CheckedFunction, Undefined, random_weights
from stoker.solvers.diagnosis import Finding, diagnose, entry_name
from stoker.solvers.differences import LONGEST_STEP, SURE, Slopes, rms

_UPSTREAM = -0.5
_HIDDEN = Finding(
    "unknown",
    "The gradient could not be checked: noise in the value hides its changes. Compute in float64, "
    "tighten the solver's tolerance, or take out a large constant term.",
)
_LIMITS = "If the function is defined only within limits, pass them: bounds=(lower, upper)."


@dataclass
class Search:
    """Looks first at a random point near x, where no symmetry hides a mistake and no kink lies."""

    function: CheckedFunction
    x: Array
    lower: Array
    upper: Array
    rtol: float
    near: Slopes | None = None
    resolution: float = 0.0
    """The smallest mistake that would have been seen, beside the gradient's length."""

    def run(self) -> Finding | None:
        self.rng, function = np.random.default_rng(0), self.function
        given = Slopes(function, self.x, *function.first)
        if finding := self._non_finite(given, "at x"):
            return finding
        finding = self._on_any_scale(given)
        if finding or function.weights.size == 1 or self.near is None:
            return finding
        resolution = self.resolution
        with contextlib.suppress(Undefined):
            if self._balance(self.near):
                finding = self._on_any_scale(Slopes(function, self.x))
        self.resolution = resolution
        if not finding or finding is _HIDDEN or finding.cause in ("non-finite", "stateful"):
            return None
        return finding._replace(text=f"With each output on its own scale: {finding.text}")

    def _on_any_scale(self, given: Slopes) -> Finding | None:
        """A step is in proportion to its entry, and does not cross zero, where poles tend to be."""
        size, width = np.abs(self.x), self.upper - self.lower
        typical, effect = np.median(size[size > 0]) if size.any() else 1, size * abs(given.gradient)
        is_zero = (size <= 1e-5 * min(typical, 1)) & (effect <= 1e-5 * effect.max())
        scale = np.where(is_zero, min(typical, 1), np.clip(typical, size, 10 * size)).clip(0, width)
        finding = self._examine(scale, is_zero)
        if finding is _HIDDEN or (finding is None and self.resolution > 0.04):
            # Longer steps, for heavy noise, or for an x that is small only by chance.
            earlier, is_small = self.resolution, (size < 0.1) & (np.median(size) < 0.1)
            reach = np.where(is_small, 1, scale).clip(0, width)
            room = np.where(is_small | is_zero, 1.6 * reach, np.minimum(8 * scale, 12 * size))
            with contextlib.suppress(Undefined):
                later = self._examine_once(reach, room, is_small | is_zero)
                finding = finding if later is _HIDDEN else later
            self.resolution = min(earlier, self.resolution)
        if finding and finding.cause not in ("non-finite", "stateful"):
            shares = self._smooth_shares(scale)
            finer = self._examine(shares * scale, is_zero) if shares.min() < 1 else finding
            return finer if self.resolution < 0.04 else finding
        return finding

    def _smooth_shares(self, scale: Array) -> Array:
        """The share of its scale on which each entry of the gradient changes, if that is tiny."""
        shares, offset = np.ones(len(scale)), scale * random_weights(self.rng, len(scale))
        with contextlib.suppress(Undefined):
            here = Slopes(self.function, self._inside(self.x, 0.01 * scale))
            allowed = 0.1 * np.abs(here.gradient * scale) + 0.01 * rms(here.gradient * scale)
            for share in 1e-4 * 30.0 ** -np.arange(8):
                there = Slopes(self.function, here.point + share * offset)
                is_rough = np.abs(there.gradient - here.gradient) * scale > allowed
                shares[is_rough] = share
                if share < 1e-5 and not is_rough.any():
                    break
            shares[is_rough] = 1  # A kink at x
        return shares

    def _balance(self, near: Slopes) -> bool:
        """Weigh each output by how little it changes, if they differ. Noise is not magnified."""
        function, point, scale = self.function, near.point, near.scale
        offsets = LONGEST_STEP * scale * random_weights(self.rng, 3 * len(scale)).reshape(3, -1)
        offsets = np.vstack([0 * scale, 1e-5 * offsets[0], -1e-5 * offsets[0], offsets])
        middle, ahead, behind, *far = (to_array(function.outputs(point + o)) for o in offsets)
        noise = np.abs(ahead + behind - 2 * middle) + np.spacing(np.abs(middle)) * (middle != 0)
        sizes = (np.abs(far - middle).max(0) + 1e4 * noise).ravel()
        least = sizes[sizes > 0].min(initial=sizes.max())
        if sizes.max() <= 4 * least:
            return False
        shares = (least / sizes.clip(least)).clip(128 * torch.finfo(function.first[1].dtype).tiny)
        function.weights = function.weights * np.exp2(np.log2(shares).round())
        return True

    def _examine(self, scale: Array, is_zero: Mask) -> Finding | None:
        """Come closer to x for as long as the function is undefined."""
        for reach in (1.0, 1e-2, 1e-4):
            try:
                return self._examine_once(reach * scale, reach * scale, is_zero)
            except Undefined as error:
                if reach == 1e-4 and error.__cause__:
                    error.__cause__.add_note(f"check_gradient called it near x. {_LIMITS}")
                    raise error.__cause__ from None
        return Finding("non-finite", f"The value is not finite at some points near x. {_LIMITS}")

    def _examine_once(self, reach: Array, scale: Array, is_zero: Mask) -> Finding | None:
        function, x, rng = self.function, self.x, self.rng
        offset = 0.2 * random_weights(rng, len(x)) * rng.uniform(0.1, 1, len(x))
        away = np.where(x < 0, -1, 1) * (0.05 + np.abs(offset)) * reach
        offset = np.where(is_zero, away, offset * np.minimum(np.abs(x), reach))
        is_out = (x + offset < self.lower) | (x + offset > self.upper)
        near = Slopes(function, self._inside(x + np.where(is_out, -offset, offset), scale))
        # The same point again, with its backward pass held until another has been evaluated.
        held, at_x = function.forward(near.point), Slopes(function, self._inside(x, scale))
        again = function.gradient(*held, _UPSTREAM)
        drift = abs(function.value(held[1]) - near.value)
        if finding := self._non_finite(near, "near x") or self._unrepeatable(near, at_x, again):
            return finding

        self.near = near
        near.start(scale, self.rtol, rng)
        near.calibrate(near.directions[3])
        near.error = max(near.error, drift / near.step / 2)
        near.measure()
        is_blind = near.blur > 0.5 and 4 * SURE * near.error > scale @ np.abs(near.gradient)
        if is_blind and drift > function.rounding:
            return Finding(
                "stateful",
                f"Two calls at the same point gave values {drift:.3g} apart, too far to check the "
                "gradient. Reset what the function keeps between calls, fix its random numbers, "
                "and put any network in eval mode.",
            )
        finding = diagnose(near) or (_HIDDEN if is_blind else None)
        self.resolution = self.rtol + near.blur
        if finding or self.resolution > 0.03:
            return finding

        # The gradient is right nearby. It may still be wrong at x, unless x is on a kink.
        at_x.start(scale, self.rtol, rng)
        at_x.step, at_x.error, at_x.is_at_x = near.step, near.error, True
        at_x.measure(2)
        noise = max(near.error, near.misfit())
        if at_x.misfit() <= min(30 * noise, near.tolerance + at_x.tolerance):
            return None
        at_x.calibrate(at_x.worst)
        at_x.error = max(at_x.error, noise)
        at_x.measure()
        finding = diagnose(at_x)
        return finding and finding._replace(text=f"At x itself, though not near it: {finding.text}")

    def _inside(self, point: Array, scale: Array) -> Array:
        """The nearest point from which every step stays within the bounds."""
        margin = 1.001 * LONGEST_STEP * scale
        return np.clip(point, self.lower + margin, self.upper - margin)

    def _non_finite(self, at: Slopes, where: str) -> Finding | None:
        indices = np.flatnonzero(~np.isfinite(at.gradient)).tolist()
        if not np.isfinite(at.value):
            text = f"The value is {at.value} at x. Check at a point where the function is defined."
            return Finding("non-finite", text, indices)
        if not indices:
            return None
        text = (
            f"The gradient is not finite {where} in {len(indices)} of its {len(at.point)} entries: "
            f"{entry_name(indices[0], self.function.shape)} is {at.gradient[indices[0]]}. Look for "
            "a division by zero, or a root or logarithm of zero, even in a discarded branch."
        )
        return Finding("non-finite", text, indices)

    def _unrepeatable(self, near: Slopes, other: Slopes, again: Array) -> Finding | None:
        """`again` is near's gradient once more, for another upstream gradient, after `other`."""
        if self.function.changes_its_input:
            return Finding(
                "stateful",
                "The function changes its argument behind autograd's back. Give the solver a copy: "
                "x.detach().numpy().copy().",
            )
        change = rms(again / _UPSTREAM - near.gradient)
        allowed = 10 * self.rtol * rms(near.gradient)
        # A small change may be an inexact solver's, unless the result is just the other point's.
        if change <= allowed and not rms(again / _UPSTREAM - other.gradient) < 1e-3 * change:
            return None
        if rms(again - near.gradient) <= allowed:
            return Finding(
                "scale",
                "backward ignores the gradient that it is given, which goes unnoticed only while "
                "the function is the last in the chain. Return grad_output * gradient.",
            )
        return Finding(
            "stateful",
            "The gradient at a point depends on other calls, so f(a) + f(b) would get a wrong one. "
            "Take it in forward, right after the value, and save a copy, as differentiable() does. "
            "Clear any array that it is summed into, and fix any random numbers.",
        )
