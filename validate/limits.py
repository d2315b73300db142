"""Every threshold of the gate. docs/gate.md gives the measurements behind them."""

FP16_MAX = 65_504.0

# Mean KL divergence, in nats, over a cell's tokens and over its worst run of WINDOW tokens.
WINDOW = 32
# The most that a prompt's first token counts for.
FIRST_TOKEN_KL = 0.5
ARITHMETIC_KL = 0.05
ARITHMETIC_WINDOW_KL = 0.5
# From the source, by the fewest bits in the checkpoint. 16 stands for unquantized.
SOURCE_KL = {16: 0.1, 8: 0.25, 4: 1.5, 3: 3.0, 2: 4.0}
SOURCE_WINDOW_FACTOR = 3.0
WARN_SOURCE_KL = 0.2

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
# The share of a cell's answers that may not be reached.
DEGENERATE_SHARE = 0.5
LOOPING_SHARE = 0.9
# Of the four short chat probes.
DEGENERATE_CHATS = 3

# A fact or a stop is lost where the source gives it this probability, and the checkpoint LOST times that.
# No model guesses the fact, so a modest probability shows recall.
RECALLED = 0.05
STOPS = 0.5
LOST = 0.02

# A module's weight error, over the error that its bits and group size predict.
MODULE_ERROR_RATIO = 6.0
# GPTQ gives the few channels that carry a huge activation far more error than the rest.
CHANNEL_ERROR_RATIO = 30.0
LOST_CHANNEL_RATIO = 4.0
# The error that a change of dtype, or folding a factor in 16 bits, explains.
ROUNDING_ERROR = 0.01
GAIN_ERROR = 0.15
ZERO_POINT_BIAS = 0.6

# A server decodes greedily, so a token this far below the checkpoint's own choice is strange.
# A few are allowed, because tokenizing its text again does not always give the tokens that it wrote.
SERVED_TOKEN_NATS = 2.0
SERVED_STRANGE_TOKENS = 5
SERVED_STRANGE_SHARE = 0.2
SERVED_LOGPROB_GAP = 0.3
