"""Randomized block Lanczos for the leading eigenpairs of a symmetric operator.

The basis is [multiplied | queued]. A step multiplies a block from the head of the queue,
orthogonalises the products against the whole basis and queues what is new, so that

    M @ multiplied = basis @ coupling

always holds, and gives every residual without another product.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.counter import normal_rows
from lofistream.arrays.device import Array, Device, beside, library, namespace, to_host
from lofistream.linalg.convergence import Goal, Ritz, Verdict
from lofistream.linalg.keeper import Keeper
from lofistream.linalg.operator import BelowRounding, SymmetricOperator
from lofistream.linalg.orthogonal import extend_basis, fix_signs, gaussian_like
from lofistream.naming import split_seed

# Products are nudged at random by this share before they are orthogonalised. When the Krylov
# space is invariant (a breakdown) only the nudge is left, and the search goes on from it.
_NUDGE = 1e-14
_CALM_STEPS = 2


@dataclass(frozen=True)
class Eigenpairs:
    values: np.ndarray  # signed, strongest first
    vectors: Array  # [feature, direction]
    residuals: np.ndarray  # ‖M v − λ v‖
    resolved: int
    converged: bool
    numerical_rank: int  # how many values stand above rounding error
    steps: int


@dataclass(frozen=True)
class State:
    basis: Array  # [feature, multiplied + queued]
    coupling: Array  # [multiplied + queued, multiplied]
    rotation: Array  # multiplied vectors -> Ritz vectors
    ritz: Ritz
    steps: int = 0
    calm_steps: int = 0
    earliest_stop: int = 0

    @property
    def multiplied(self) -> int:
        return self.coupling.shape[1]

    @property
    def queued(self) -> int:
        return self.basis.shape[1] - self.multiplied


@dataclass(frozen=True)
class Lanczos:
    goal: Goal
    dimension: int
    block: int
    capacity: int  # most basis vectors held; beyond it the basis is restarted
    seed: int

    @staticmethod
    def least_capacity(dimension: int, rank: int, block: int) -> int:
        """Room for the wanted vectors, as many to spare, and a queue widened for a cluster."""
        return min(dimension, 2 * rank + max(rank, block) + 3 * block + 8)

    @property
    def nbytes(self) -> int:
        """Two copies of the basis, the block's work space and the projected problem."""
        vectors = 2 * self.capacity + 6 * self.block
        return 8 * (self.dimension * vectors + 7 * self.capacity**2)

    def step_work(self, steps: int) -> float:
        """The float64 algebra of the last of `steps`, counted as float32 operations."""
        basis = min(self.capacity, steps * self.block)
        columns = max(self.block, 32)  # a thinner block waits for memory
        return 2 * (8 * self.dimension * basis * columns + 6 * basis**3)

    def start(self, device: Device = "cpu") -> State:
        """A random block."""
        xp = library(device)
        empty = xp.zeros((self.dimension, 0))
        ritz = Ritz(np.zeros(0), np.zeros(0), np.zeros(0))
        if self.block == self.dimension:  # one step solves it exactly
            return State(xp.eye(self.dimension), empty, empty[:0], ritz)
        return self._queue_fresh(State(empty, empty[:0], empty[:0], ritz), self.block)

    def next_block(self, state: State) -> Array:
        return state.basis[:, state.multiplied : state.multiplied + self.block]

    def advance(self, state: State, product: Array) -> State:
        """The state after `product` = M @ next_block(state)."""
        xp = namespace(product)
        held, columns = state.basis.shape[1], product.shape[1]
        basis = state.basis
        if room := min(columns, self.dimension - held):
            seed = split_seed(self.seed, "nudge", state.steps)
            fresh = normal_rows(seed, xp.arange(self.dimension), room).astype(np.float64)
            if room == columns:  # otherwise any basis of what is left of the space will do
                size = float(xp.abs(product).max()) or 1.0
                fresh = product / size + _NUDGE * fresh
            basis = xp.concatenate([basis, extend_basis(basis, fresh)], axis=1)
        coupling = xp.pad(state.coupling, ((0, room), (0, 0)))
        coupling = xp.concatenate([coupling, basis.T @ product], axis=1)

        projected = coupling[: coupling.shape[1]]
        values, rotation = xp.linalg.eigh((projected + projected.T) / 2)
        residuals = xp.linalg.norm(coupling[len(projected) :] @ rotation, axis=0)
        ritz = Ritz(to_host(values), to_host(residuals), earlier=state.ritz.values)
        return State(
            basis, coupling, rotation, ritz, state.steps + 1, state.calm_steps, state.earliest_stop
        )

    def solve(
        self,
        operator: SymmetricOperator,
        state: State,
        max_steps: int,
        on_step: Callable[[State, Verdict], None] = lambda *_: None,
        exact: SymmetricOperator | None = None,
        keeper: Keeper = Keeper(),
    ) -> Eigenpairs:
        """Step from `state` until the goal is met or `max_steps` have been taken in all.

        If `operator` is a rounded form of `exact`, one product with that checks the result.
        """
        # A state from a run with more memory may not fit.
        kept = keeper.recall()
        reviewed = kept is not None and self._holds(kept)
        state, kept = kept if reviewed else state, None
        while True:
            if state.steps and not reviewed:
                state, verdict, converged = self._review(state)
                on_step(state, verdict)
                if converged or state.steps >= max_steps:
                    pairs = self._eigenpairs(state, verdict, converged)
                    return to_host(pairs if exact is None else self._checked(pairs, state, exact))
            if min(state.basis.shape[1] + self.block, self.dimension) > self.capacity:
                state = self._restart(state, spare=self.block)
            keeper.keep(state)
            state, reviewed = self.advance(state, operator @ self.next_block(state)), False

    def _holds(self, state: State) -> bool:
        room = self.capacity - state.queued - self.block  # that a restart would have
        whole = self.capacity == self.dimension
        return whole or (state.basis.shape[1] <= self.capacity and room >= self.goal.rank + 4)

    def _review(self, state: State) -> tuple[State, Verdict, bool]:
        verdict = self.goal.judge(state.ritz)
        state = replace(state, calm_steps=state.calm_steps + 1 if verdict.calm else 0)
        if not state.queued:  # the basis is the whole space
            return state, verdict, True
        settled = verdict.complete or state.calm_steps >= _CALM_STEPS
        if not settled or state.steps < state.earliest_stop:
            return state, verdict, False
        if verdict.cluster < state.queued or state.basis.shape[1] == self.dimension:
            return state, verdict, verdict.cluster < state.queued
        # A queue of q vectors can find only q copies of one eigenvalue. Widen it, and give the
        # fresh vectors as many products as the first ones have had.
        depth = math.ceil(state.steps * self.block / state.queued)
        count = min(state.queued, self.goal.rank - state.queued)
        if min(state.basis.shape[1] + count, self.dimension) > self.capacity:
            state = self._restart(state, spare=count + self.block)
        state = self._queue_fresh(state, count)
        stop = state.steps + math.ceil(depth * state.queued / self.block)
        return replace(state, earliest_stop=stop), self.goal.judge(state.ritz), False

    def _queue_fresh(self, state: State, count: int) -> State:
        xp, held = namespace(state.basis), state.basis.shape[1]
        count = min(count, self.dimension - held)
        fresh = gaussian_like(state.basis, (self.dimension, count), self.seed, 0, state.steps)
        basis = xp.concatenate([state.basis, extend_basis(state.basis, fresh)], axis=1)
        return replace(state, basis=basis, coupling=xp.pad(state.coupling, ((0, count), (0, 0))))

    def _restart(self, state: State, spare: int) -> State:
        """Thick restart. Converged vectors are locked: kept, and never multiplied again."""
        xp, values, rank = namespace(state.basis), state.ritz.values, self.goal.rank
        room = self.capacity - state.queued - spare
        # Both ends of the spectrum stay, so that an outlier still rising at either is not damped.
        ends = np.r_[:2, len(values) - 2 : len(values)] % len(values)
        leading = self.goal.leading(values)[: rank + (room - rank - 4) // 2]
        kept = np.union1d(leading, ends)
        rotation = state.rotation[:, xp.asarray(kept)]
        done = state.multiplied
        return replace(
            state,
            basis=xp.concatenate([state.basis[:, :done] @ rotation, state.basis[:, done:]], axis=1),
            coupling=xp.concatenate(
                [rotation.T @ state.coupling[:done] @ rotation, state.coupling[done:] @ rotation]
            ),
            rotation=xp.eye(len(kept)),
            ritz=Ritz(values[kept], state.ritz.residuals[kept], values[kept]),
        )

    def _checked(self, pairs: Eigenpairs, state: State, exact: SymmetricOperator) -> Eigenpairs:
        """With the exact operator's own values and residuals, unless rounding has spoilt them."""
        product, ritz = exact @ pairs.vectors, state.ritz.values
        values = (product * pairs.vectors).sum(axis=0)
        product -= values * pairs.vectors
        values, residuals = to_host((values, namespace(product).linalg.norm(product, axis=0)))
        allowed = np.maximum(self.goal.limits(ritz), 1.1 * state.ritz.residuals)
        if (residuals > allowed[self.goal.leading(ritz)[: len(values)]]).any():
            raise BelowRounding
        order = self.goal.leading(values)
        vectors = pairs.vectors[:, beside(product, order.copy())]
        return replace(pairs, values=values[order], vectors=vectors, residuals=residuals[order])

    def _eigenpairs(self, state: State, verdict: Verdict, converged: bool) -> Eigenpairs:
        xp = namespace(state.basis)
        wanted = self.goal.leading(state.ritz.values)[: self.goal.rank]
        values, rotation = state.ritz.values[wanted], state.rotation[:, xp.asarray(wanted)]
        # In the basis's coordinates. Unlike the Ritz residuals, this shows the products' rounding.
        defect = state.coupling @ rotation
        defect[: state.multiplied] -= rotation * xp.asarray(values)
        return Eigenpairs(
            values=values,
            vectors=fix_signs(state.basis[:, : state.multiplied] @ rotation),
            residuals=to_host(xp.linalg.norm(defect, axis=0)),
            resolved=verdict.resolved,
            converged=converged,
            numerical_rank=int((np.abs(values) > self.goal.noise(state.ritz.values)).sum()),
            steps=state.steps,
        )
