"""A layer's parts, for people to read."""

from lofistream.features.convolution import ConvLift
from lofistream.features.hermite import HermiteLift
from lofistream.features.lift import RandomLift
from lofistream.features.nystrom import KernelLift
from lofistream.features.structured import StructuredLift
from lofistream.user_code import UserFunction

HEADER = ("step", "is", "outputs")
_SHOWN_EIGENVALUES = 4


def spectrum_text(
    values: list[float], linear: int, significant: int | None, *, refined: bool
) -> str:
    text = f"rank {len(values)}" + f" + {linear} linear" * bool(linear) + ", refined" * refined
    text += f", {significant} significant" * (significant is not None)
    shown = " ".join(f"{value:+.3g}" for value in values[:_SHOWN_EIGENVALUES])
    more = " ..." * (len(values) > _SHOWN_EIGENVALUES)
    return f"{text}; eigenvalues {shown}{more}" if shown else text


def lift_row(lift: RandomLift | HermiteLift | StructuredLift | KernelLift | ConvLift) -> list[str]:
    if isinstance(lift, ConvLift):
        pool, kernel = lift.pool, shape_text(lift.patches.kernel)
        text = f"{activation_name(lift.lift.activation)} of {kernel} patches"
        text += f", {pool.kind} of {shape_text(pool.window)}" * (max(pool.window) > 1)
        return ["lift", text, shape_text((*lift.sides, lift.width))]
    name = "hermite" if isinstance(lift, HermiteLift) else activation_name(lift.activation)
    return ["lift", name + " kernel" * isinstance(lift, KernelLift), f"{lift.width:,}"]


def activation_name(activation: str | UserFunction) -> str:
    return activation if isinstance(activation, str) else activation.reference


def shape_text(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{side:,}" for side in shape) or "1"
