"""Every threshold that an output is held to. Plain numbers are SQNRs in decibels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Tolerance:
    """What a quantized model's outputs must keep of the float model's.

    Attributes:
        sqnr: The least SQNR of a float output, over all samples.
        per_sample: Most single samples must have that SQNR too, as a large one hides the others.
        kl: Maps a minimum number of classes to the greatest KL divergence of such logits, in nats.
        flips: The greatest fraction of an integer output that may differ, or None for any.
        logits_by_kl: The SQNR of logits does not count while they keep most of their information.
    """

    sqnr: float
    per_sample: bool = False
    kl: Mapping[int, float] = field(default_factory=dict)
    flips: float | None = None
    logits_by_kl: bool = False

    def most_kl(self, classes: int) -> float | None:
        return next((limit for least, limit in self.kl.items() if classes >= least), None)


# Repair holds a model to this. Over a vocabulary SQNR says little. The aim there is 1% of perplexity on
# unseen input, which fares up to a fifth worse than the samples. Among an image model's many labels, mostly
# the top one counts. The limits for few classes and for integers are what about 20 dB gives them.
REQUIRED = Tolerance(20.0, per_sample=True, kl={2048: 0.008, 256: 0.03, 0: 0.1}, flips=0.1)
# Outside this, the user gets a warning. Its KL divergence is 1.3 times the perplexity.
USABLE = Tolerance(15.0, per_sample=True, kl={0: 0.25}, flips=0.15)
USABLE_AT_4_BITS = replace(USABLE, logits_by_kl=True)
# A report calls this close. Integers that are this close are magnitudes, such as pixels, and not labels.
CLOSE = 25.0

# A kernel against the reference graph. It may round a value the other way, or differ by its own rounding.
KERNEL_STEPS = 1.5
KERNEL = 25.0
# A float kernel, or another runtime, may sum in another order or approximate a function as bfloat16 would.
FLOAT_KERNEL = 40.0
# Two forms of one model, such as a module and its exported file.
SAME_MODEL = 50.0
# Two runs of the same ops, such as a module and its trace, in float32 and in 16 bits.
SAME_OPS, SAME_OPS_IN_16_BITS = 60.0, 25.0
# An error this far below a model's largest output is float rounding.
FLOAT_ROUNDING = 100.0
