from dataclasses import dataclass


@dataclass(frozen=True)
class PassSettings:
    """What passes need to know of the user's options.

    A layer is quantized if its estimated time in 8 bits, times ``cost_margin``, beats float; 0 turns
    the cost model off. The runner leaves out the passes in ``skipped``. With ``grams``,
    ``compensate_rounding`` takes 8-bit weights too. ``weight_bits`` is for ``narrow_weights``. With
    ``is_decoder``, the model is a generator's core. Only it reads the keys and values that it returns, so a
    target may grow them in place, and store them in another dtype. With ``progress``, slow passes show a
    bar.
    """

    cost_margin: float = 0.0
    skipped: frozenset[str] = frozenset()
    grams: bool = False
    weight_bits: int = 8
    is_decoder: bool = False
    progress: bool = False
