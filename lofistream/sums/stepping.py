"""Steps of gradient descent on small batches, taken as the rows stream by."""

from dataclasses import dataclass, replace

import numpy as np

from lofistream.arrays.cost import Cost
from lofistream.arrays.device import Array, array_bytes, namespace, to_host
from lofistream.arrays.kernels import matmul
from lofistream.arrays.tile import Field, Fields, Tile, row_bytes
from lofistream.engine import rates
from lofistream.engine.passes import Statistic
from lofistream.features.backpropagation import Backpropagation, gradient_slabs, row_losses
from lofistream.features.lift import RandomLift
from lofistream.features.positions import tile_fields
from lofistream.features.single_steps import SingleSteps
from lofistream.features.updates import Motion, Updater, UpdateRule, normalize
from lofistream.sums.backpropagation import examples, require_finite

MOST_LOSSES = 2048
_BLOCK_ROWS, _MOST_DELAYED = 128, 32
_MOST_OUTPUTS = 1024  # of steps whose losses wait to be summed
_CALL_SECONDS = 1e-5  # for each step of the network, however few the rows
_SINGLES_GAIN = 8


def loss_span(steps: int) -> int:
    """How many steps share an entry in the record of losses."""
    return -(-steps // MOST_LOSSES)


@dataclass(frozen=True)
class TrainingState:
    """Where training stands after `step` steps."""

    step: int
    motion: Motion
    losses: np.ndarray  # the batches' mean losses, summed over each span of steps

    @classmethod
    def starting(cls, motion: Motion, steps: int) -> "TrainingState":
        return cls(0, motion, np.zeros(-(-steps // loss_span(steps))))


@dataclass(frozen=True)
class Steps(Statistic[TrainingState]):
    """Carries `start` on to the step `stop`. One lane must see the rows, in order, from the first
    of the batch that is next."""

    start: TrainingState
    rule: UpdateRule
    stop: int
    batch: int
    repeats: int = 1

    def add(self, accumulator: "_Loop | None", tile: Tile) -> "_Loop":
        loop = accumulator or _Loop(self, tile_fields(tile)["x"])
        loop.add(examples(tile))
        return loop

    def seal(self, accumulator: "_Loop") -> TrainingState:
        return TrainingState(
            accumulator.step, require_finite(accumulator.motion), accumulator.losses
        )

    def merge(self, first: TrainingState, second: TrainingState) -> TrainingState:
        """A later state supersedes an earlier one."""
        return max(first, second, key=lambda descent: descent.step)

    def finish(self, total: TrainingState, rows: int) -> TrainingState:
        return total

    def cost(self, fields: Fields) -> Cost:
        network, size = self.start.motion.network, array_bytes(self.start)
        each = gradient_slabs(network, fields["x"], self.rule.frozen).cost
        calls = _CALL_SECONDS * len(network.steps) * rates.CORE_FLOPS / self.batch
        calls /= _SINGLES_GAIN if self.singles else 1
        moving = 4 * size / (_BLOCK_ROWS if self.delays else self.batch)
        held = 3 * size + (2 * self.batch + _BLOCK_ROWS) * row_bytes(fields)
        return replace(
            each,
            operations=self.repeats * each.operations,
            work=self.repeats * (each.work + calls),
            traffic=self.repeats * (each.traffic + moving),
            accumulator=each.accumulator + held,
            partial=size,
            result=size,
        )

    @property
    def delays(self) -> bool:
        dense = isinstance(self.start.motion.network.steps[0], RandomLift)
        return dense and self.batch <= _MOST_DELAYED and not self.rule.momentum

    @property
    def singles(self) -> bool:
        return (
            self.delays
            and self.batch == 1
            and SingleSteps.suit(self.start.motion.network, self.rule)
        )


class _Loop:
    def __init__(self, steps: Steps, x: Field) -> None:
        self._steps, self._rule, start = steps, steps.rule, steps.start
        self.step, self.motion = start.step, start.motion.copy(steps.rule)
        self.losses = to_host(start.losses).copy()
        network, frozen = self.motion.network, steps.rule.frozen
        self._network = Backpropagation(network, steps.rule.loss, frozen)
        self._updater = Updater(self.motion, steps.rule)
        self._slabs = gradient_slabs(network, x, frozen)
        self._whole = steps.batch <= self._slabs.rows
        self._waiting: list[Tile] = []  # the rows of an unfinished batch

    def add(self, rows: Tile) -> None:
        batch = self._steps.batch
        if self._waiting:
            wanted = batch - sum(map(len, self._waiting))
            self._waiting.append(_rows(rows, 0, wanted))
            if len(rows) < wanted:
                return
            self._descend(_joined(self._waiting))
            rows = _rows(rows, wanted, len(rows))
        whole = len(rows) - len(rows) % batch
        self._descend(_rows(rows, 0, whole))
        self._waiting = [_rows(rows, whole, len(rows))] * (whole < len(rows))

    def _descend(self, rows: Tile) -> None:
        """Over whole batches."""
        steps, first = self._steps, self.step
        size = steps.batch * (_BLOCK_ROWS // steps.batch if steps.delays else 1)
        take = self._singles if steps.singles else self._delayed if steps.delays else self._plain
        outputs: list[Array] = []
        targets: list[Array] = []
        for start in range(0, count := len(rows), size):
            take(_rows(rows, start, start + size), outputs, targets)
            if len(outputs) >= _MOST_OUTPUTS or start + size >= count:
                self._record(first, outputs, targets)
                first, outputs, targets = self.step, [], []

    def _record(self, first: int, outputs: list[Array], targets: list[Array]) -> None:
        """The losses of the steps from `first` on."""
        if outputs:
            xp, rule = namespace(outputs[0]), self._rule
            losses = row_losses(rule.loss, xp.concatenate(outputs), xp.concatenate(targets))
            means = require_finite(to_host(losses.reshape(-1, self._steps.batch).mean(axis=1)))
            np.add.at(self.losses, np.arange(first, self.step) // loss_span(rule.steps), means)

    def _repeats(self) -> range:
        """The steps on the next batch."""
        repeats = self._steps.repeats
        return range(self.step, min((self.step // repeats + 1) * repeats, self._steps.stop))

    def _plain(self, batch: Tile, outputs: list[Array], targets: list[Array]) -> None:
        slabs = [batch] if self._whole else self._slabs.split(batch)
        for step in self._repeats():
            rate = self._rule.rate_at(step)
            found, moves = self._network.gradient(slabs, -rate / self._steps.batch)
            for index, own in enumerate(moves):
                self._updater.move(index, own, rate)
            outputs += found
            targets.append(batch["target"])
            self.step += 1

    def _singles(self, block: Tile, outputs: list[Array], targets: list[Array]) -> None:
        """All of the block's steps at once, unless the stretch cuts a row's repeats."""
        repeats, wanted = self._steps.repeats, block["target"]
        end, steps = (
            self.step + len(block) * repeats,
            SingleSteps(self.motion.network, self._rule, repeats),
        )
        whole = not self.step % repeats and end <= self._steps.stop
        with np.errstate(divide="ignore"):
            found = steps.take(block.flat(), wanted) if whole else None
        if found is None:
            return self._delayed(block, outputs, targets)
        outputs.append(found)
        targets.append(namespace(wanted).repeat(wanted, repeats, axis=0))
        self.step = end

    def _delayed(self, block: Tile, outputs: list[Array], targets: list[Array]) -> None:
        """The same steps, with the first matrix W left as it is until the end of the block.

        Meanwhile it stands for W·scales + Xᵀ·pending, where X is the block. Its product with a
        row then needs only XW and XXᵀ, so W is read in two large products and not at every step.
        """
        network, rule, batch = self._network, self._rule, self._steps.batch
        first, upper = network.first, list(enumerate(network.trained))[1:]
        x, matrix, bias, product = block.flat(), first.layer.matrix, first.layer.bias, first.product
        xp, spherical = namespace(x), self._updater.spherical[0]
        products, gram = matmul(x, matrix), matmul(x, x.T)
        pending, scales = xp.zeros(products.shape, x.dtype), xp.ones(matrix.shape[1], x.dtype)
        shrinks = spherical or rule.weight_decay
        for start in range(0, len(x), batch):
            stop = start + batch
            overlaps, earlier, own = gram[start:stop, :stop], pending[:stop], pending[start:stop]
            base, wanted = products[start:stop], block["target"][start:stop]
            for step in self._repeats():
                rate, h = rule.rate_at(step), product(overlaps, earlier)
                h += base * scales if shrinks else base
                z = first.activate(h.copy() if spherical else h)
                outputs.append(network.run(z, wanted, -rate / batch))
                targets.append(wanted)
                for index, layer in upper:
                    self._updater.move(index, layer.gradient(), rate)
                signal = first.signal
                if bias is not None:
                    bias += signal.sum(axis=0)
                if shrinks:
                    kept = 1 - rate * rule.weight_decay
                    if spherical:  # the move's part along each unit, and its square norm
                        along = (signal * h).sum(axis=0)
                        size = (signal * product(overlaps[:, start:], signal)).sum(axis=0)
                        gains = (1 + size - along * along) ** -0.5
                        kept, signal = (1 - along) * gains, signal * gains
                    earlier *= kept
                    scales *= kept
                own += signal
                self.step += 1
        if shrinks:
            matrix *= scales
        matrix += matmul(x.T, pending)
        if spherical:
            normalize(matrix)


def _rows(tile: Tile, start: int, stop: int) -> Tile:
    return Tile(tile.start + start, {name: a[start:stop] for name, a in tile.arrays.items()})


def _joined(tiles: list[Tile]) -> Tile:
    xp, names = namespace(tiles[0]["x"]), tiles[0].arrays
    return Tile(tiles[0].start, {name: xp.concatenate([t[name] for t in tiles]) for name in names})
