"""Properties that an op definition can declare. Passes test these, and keep no lists of op names."""

from enum import Flag, auto


class Trait(Flag):
    """Passes rely on each trait without checking it. Its absence promises nothing."""

    # What sort of op it is.
    LAYER = auto()
    """It multiplies its first operand by ``weight`` and adds ``bias``, as a linear or a convolution does."""
    WEIGHTED = auto()
    """Its ``weight`` sets the dtype that it works in."""
    MATMUL = auto()
    """It multiplies batches of matrices, whatever their strides."""
    NORM = auto()
    """It normalizes a float tensor."""
    ACTIVATION = auto()
    """It is a function of its first operand that keeps the shape, and that a layer may end with."""
    BROADCASTS = auto()
    """It is arithmetic between the elements of operands that broadcast."""
    RESAMPLES = auto()
    """It pools or resizes each channel separately. Its name ends in its number of axes, as ``2d`` does."""
    VIEW = auto()
    """Its result is a view of its first operand, or may be."""
    SLICES = auto()
    """Its results are parts of its operand."""
    CONCATENATES = auto()
    """Its result is its operands, concatenated or stacked."""
    STORES = auto()
    """It puts a value into a container."""

    # What it does to shapes and to memory.
    GIVES_AXES = auto()
    """Its result is never 0-d."""
    KEEPS_SHAPE = auto()
    """Its result has the shape of its first operand. ``ACTIVATION`` says so too."""
    KEEPS_LAYOUT = auto()
    """In float it gives channels-last output for channels-last input, and only then."""
    RESETS_LAYOUT = auto()
    """Its result is contiguous, whatever its input is."""
    CHANGES_LAYOUT = auto()
    """Its 8-bit kernels may give another layout than its float kernel."""
    REDUCES = auto()
    """It takes axes away, and the layout with them."""
    SEES_STRIDES = auto()
    """Its result, or whether it raises, depends on its operand's strides."""
    RUNS_IN_PLACE = auto()
    """Its in-place form is as good, and worth using on a tensor that nothing else needs."""

    # What it does to values.
    MOVES = auto()
    """It moves elements without changing them."""
    GATHERS = auto()
    """Its values come from its first operand. The others say which."""
    READS_FIRST_ONLY = auto()
    """It takes only a shape or a dtype from its other operands."""
    READS_NO_ELEMENTS = auto()
    """It takes only a shape or a dtype from any operand."""
    NOT_DIFFERENTIABLE = auto()
    """No gradient passes back through it."""
    CURVE = auto()
    """It is a nonlinear activation function that no scale can be moved through, as GELU is."""
    CLAMPS = auto()
    """It limits its first operand by the others."""
    SATURATES = auto()
    """It flattens out towards both ends of a fixed range."""
    LOGARITHM = auto()
    """It has a logarithm's singularity, near which it magnifies any quantization error."""
    RETURNS_INDICES = auto()
    """Its results are indices, which grow with its operand's size."""
    SUMS = auto()
    """Each element of its result is a sum, a mean or a norm of several."""
    SUMMARIZES = auto()
    """It turns scores into a prediction, as a global average or a softmax does."""
    BOUNDED = auto()
    """Its values do not grow in proportion to its operands'."""
    CENTRED = auto()
    """Its values lie on both sides of zero alike."""
    KEEPS_SMALL = auto()
    """A value near zero before it may still be near zero after it."""
    KEEPS_PROPORTIONS = auto()
    """A part of its operand that is small beside the rest stays so."""
    KEEPS_UNEVEN_CHANNELS = auto()
    """Channels that are uneven before it may be so after it, with their quantization error."""

    # How it interacts with quantization.
    COMMUTES_WITH_SCALING = auto()
    """Scaling a channel of its operands by a positive number scales its result alike."""
    COMMUTES_WITH_CLIPPING = auto()
    """Clipping before it is the same as clipping after it. That is not so for an average."""
    KEEPS_QPARAMS = auto()
    """Its results are exact under its operand's qparams, so it commutes with quantization."""
    FUSES_RELU = auto()
    """A ReLU after it is part of it, with no quantization between them."""
    DYNAMIC_PER_SAMPLE = auto()
    """It is dynamic only with a range for each sample, and only where that is asked for."""


NO_TRAITS = Trait(0)

# Another overload may do something else to values: ``view.dtype`` moves none, and ``max.other`` takes two.
OF_NAMED_OVERLOADS = (
    Trait.MOVES
    | Trait.CONCATENATES
    | Trait.COMMUTES_WITH_SCALING
    | Trait.COMMUTES_WITH_CLIPPING
    | Trait.KEEPS_QPARAMS
    | Trait.FUSES_RELU
)
