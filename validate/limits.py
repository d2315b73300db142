"""Defines every threshold of the gate. docs/internals/thresholds.md gives the measurements behind them."""

FP16_MAX = 65_504.0
FP16_LEAST_NORMAL = 2.0**-14

# Mean KL divergence, in nats, over a cell's tokens and over its worst run of WINDOW tokens.
WINDOW = 32
# The most that a prompt's first token counts for.
FIRST_TOKEN_KL = 0.5
ARITHMETIC_KL = 0.05
ARITHMETIC_WINDOW_KL = 0.5
# From the source: for unquantized weights, for each unit of their predicted relative error, and at most.
LEAST_SOURCE_KL, SOURCE_KL_PER_ERROR, MOST_SOURCE_KL = 0.1, 14.0, 1.5
SOURCE_WINDOW_FACTOR = 3.0
WARN_SOURCE_KL = 0.2
# The relative error that rounding leaves in a linear's inputs, or in the KV cache.
ACTIVATION_ERRORS = {"fp8": 0.027, "int": 0.04, "nvfp4": 0.095, "mxfp4": 0.115, "mxfp8": 0.027, "kv": 0.027}
# The KL from fp32 that this may add, over its square.
ROUNDING_KL_PER_SQUARED_ERROR = 100.0
# The KL that clipping and flushing alone may cause, and the share of one token's output that they take unremarked.
SATURATION_KL, SATURATION_WINDOW_KL, SATURATED_SHARE = 0.15, 1.0, 0.25
# What an expert with too few tokens to move that KL may lose at its median token.
RARE_EXPERT_SHARE = 0.5
# How far apart fused linears' global scales may be, and the share of a weight that Marlin may zero.
FUSED_SCALE_RATIO, ZEROED_SHARE = 1.01, 0.1

# Perplexity on plain English may not pass the vocabulary size to this power.
PERPLEXITY_EXPONENT = 0.65

# A loop is a tail of at least this many tokens that repeats at least this often.
LOOP_TOKENS = 16
LOOP_REPEATS = 3
# A loop of so few tokens is no sentence.
STUTTER_PERIOD = 4
# How much less likely than its own choices a reference may find the way into a loop, in nats.
LOOP_ENTRY_NATS = 12.0
LOOP_ENTRY_NATS_PER_TOKEN = 1.5
# Up to this share of that, the loop is one that the source would enter too, and no fault of the checkpoint.
SHARED_LOOP_ENTRY = 0.5
# The share of a cell's answers that may not be reached.
DEGENERATE_SHARE = 0.5
LOOPING_SHARE = 0.9
# Of the short chat probes, which are four, or five with tools.
DEGENERATE_CHATS = 3

# A fact or a stop is lost where the source gives it this probability, and the checkpoint LOST times that.
# No model guesses the fact, so a modest probability shows recall.
RECALLED = 0.05
STOPS = 0.5
LOST = 0.02
# The same two for each token of a tool call. One wrong token spoils it, and below about half another can win.
CALLS = 0.9
CALL_LOST = 0.5

# A module's weight error, over the error that its bits and group size predict.
MODULE_ERROR_RATIO = 6.0
# GPTQ gives the few channels that carry a huge activation far more error than the rest.
CHANNEL_ERROR_RATIO = 30.0
LOST_CHANNEL_RATIO = 4.0
# A channel is resized if it is this many times the source's size, or as much smaller, and if that makes up this share
# of its error. That may then be so many times what rounding explains.
CHANNEL_GAIN, CHANNEL_GAIN_SHARE, CHANNEL_GAIN_RATIO = 1.6, 0.35, 3.0
# The error of one weight, over the largest weight of its output plus that of the usual output.
WEIGHT_ERROR = 3.0
# The error that a change of dtype, or folding a factor in 16 bits, explains.
ROUNDING_ERROR = 0.01
# About fp16's smallest number. Weight decay leaves the weights of unused experts far below it.
DEAD_WEIGHT = 1e-7
# How far a module's size may be from the source's, or its predicted error if that is more. Under 4 bits, clipping
# shrinks a module, so there it is so many times that error.
GAIN_ERROR, FEW_BITS_GAIN_PER_ERROR = 0.15, 1.4
ZERO_POINT_BIAS = 0.6

# Training leaves some rare tokens' rows at zero, but not this share of a vocabulary, nor this many common words.
ZERO_ROWS_SHARE, ZERO_COMMON_ROWS = 0.03, 4
# The least context in which the probes tell anything: of a test model, and of one that writes language.
LEAST_CONTEXT, LEAST_LANGUAGE_CONTEXT = 64, 256

# A server decodes greedily, so a token this far below the checkpoint's own choice is strange.
# A few are allowed, because tokenizing its text again does not always give the tokens that it wrote.
SERVED_TOKEN_NATS = 2.0
SERVED_STRANGE_TOKENS = 5
SERVED_STRANGE_SHARE = 0.2
# The mean distance of a server's logprobs from fp32's may be this, plus so many times that of the gate's own cells.
SERVED_GAP, SERVED_GAP_FACTOR = 0.03, 2.0
# Without logprobs: the mean distance of its first tokens below fp32's choices may be so many times that of the gate's
# own cells, plus so many nats in all, since a few near ties can go either way.
SERVED_CHOICE_FACTOR, SERVED_CHOICE_NATS = 3.0, 1.0
# The most that one token counts for in those means.
TOKEN_GAP = 1.0


def source_kl(predicted_error: float) -> float:
    return min(LEAST_SOURCE_KL + SOURCE_KL_PER_ERROR * predicted_error, MOST_SOURCE_KL)
