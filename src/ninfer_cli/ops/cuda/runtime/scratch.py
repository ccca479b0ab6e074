"""The scratch buffers of a workspace. Each member's value says what it holds, who shares it and for how long."""

from enum import Enum, unique


@unique
class Scratch(Enum):
    """Buffers start as zeros. The vision tower has a set of its own, and `CudaTower` says how it uses them."""

    __hash__ = object.__hash__  # Enum's own is Python code, which every launch would run several times.

    # Shared by several operations.
    RESIDUAL = "The fp32 residual stream, from the start of a model's or a drafter's pass until the next one starts."
    NORMED = "The normalised residual stream, until the next operation that adds to the stream or selects rows of it."
    SQUARES = "The sums of squares that NORMED has yet to be divided by, from a GEMM or an MoE layer. Lasts as NORMED."
    LINEAR_OUTPUT = (
        "A GEMM's output or logits, until the next GEMM. Experts write their outputs to it, the sampler leaves its "
        "scores in it for logprobs, and the loader stages weights in it before the first pass."
    )
    ACTIVATIONS = "The output of attention, DeltaNet, a SwiGLU or `pair_with_next`, until the GEMM that reads it."
    TRANSIENT = "Whatever any operation needs only until it returns."

    # GEMMs. Unless stated, until the GEMM returns.
    SCALED = "NORMED after its division, until the next GEMM, MoE layer or convolution asks for it."
    TRANSFORMED = "A GEMM's rotated or permuted input, or embedding rows before their rotation is undone."
    NORMED_SWIZZLED = "A copy of NORMED in wgmma's column order. Lasts as NORMED."
    ACTIVATIONS_SWIZZLED = "A copy of a SwiGLU's output in wgmma's column order. Lasts as ACTIVATIONS."
    SWIZZLED = "Any other input in wgmma's column order."
    SPLIT_K_SUMS = "The partial sums of a split-K GEMM."
    SPLIT_K_COUNTERS = "The blocks that have arrived at each split-K reduction. The kernel resets them to zero."
    INT8_INPUTS = "The input of a GEMM that multiplies integer codes."
    QUANTISED_INPUTS = "The input of a scaled or FP4 GEMM."
    TOKEN_SCALES = "The scales of QUANTISED_INPUTS."
    ROW_SCALES = "The weights' scales in a scaled or FP4 GEMM."
    UNSCALED_SUMS = "What cuBLAS returns in a scaled GEMM."

    # Attention, DeltaNet and MoE. Unless stated, until the layer returns.
    ATTENTION_PARTIALS = "Attention's results for each split of the keys, or what it carries between slices."
    RING_OVERFLOW = "The KV pages of long spans in a layer with a sliding window."
    LATENT_QUERIES = "Latent attention's normalised query, and then its queries as latents or a slice of its heads."
    LATENT_HEADS = "Its queries once they are projected up, and then each head's output."
    VALUE_UP = "Latent attention's dequantised `value_up`, while its `key_up` is in TRANSIENT."
    DELTA_FACTORS = "DeltaNet's solved chunks."
    DELTA_UPDATES = "One for each DeltaNet layer: a verifying pass's updates or pending ones, until they are applied."
    DELTA_LAYERS = "The addresses of each DeltaNet layer's states and records. Written once."
    ROUTER_INPUTS = "The residual stream after a norm that only the router has."
    MOE_BRANCHES = "One for the shared expert's output and one for the others', where each has a norm."
    MOE_SCORES = "The router's scores."
    MOE_CHOICES = "Each token's experts and their weights."
    MOE_RANKS = "The place of each (token, expert) pair among its expert's."
    MOE_MEMBERS = "For each expert, the tokens that chose it."
    MOE_STARTS = "The position of each expert's first pair once they are sorted by expert."
    MOE_COUNTERS = "The pairs of each expert so far, and the blocks that have counted. The kernel resets them to zero."
    MOE_GROUPS = "The runs of sorted pairs that share an expert."
    EXPERT_COUNTERS = "The expert cache's clock and its counts of lookups and misses, for good."
    VISION_KV = "The keys and values of a block of the vision tower."

    # Inputs and results. Unless stated, until the model's next pass.
    INPUTS = "The `Inputs` of the model's pass, which its drafter reads too."
    LIST = "The work list of a copy or a commit, until that kernel ends."
    UPCOMING = "Each slot's last token and drafts, until that slot's next pass."
    TOKEN_COUNTS = "How often each slot has sampled each id, until the slot is opened again."
    LAST_SEEN = "For each slot with a repetition penalty, one more than each id's last index. Lasts as TOKEN_COUNTS."
    SLICE_RANKS = "The best rank in each slice of each sample's scores."
    SLICE_DRAWS = "The winner and the weight of each slice, for samples without top-k."
    SAMPLED = "The token of each sample."
    LOGPROBS = "The logprobs of each sample."
    ANCHORS = "For each span that sampled, the position of its last sampled token."
    LAST_ROWS = "For each span that sampled, the row that its last token was sampled from."
    READOUTS = "The pooled hidden states and the prompt logprobs of a prefill pass."
    ROW_SCORES = "The score of each target."

    # Drafters. Unless stated, until the operation returns.
    FEATURES = "The residual streams that `keep_features` kept, until the model's next pass."
    DRAFT_INPUTS = "The `Inputs` of a drafter's own pass, until its next."
    DRAFT_RESIDUAL = "The residual stream that `last_accepted` selected, until the drafter is done."
    CONVOLVED = "The output of `convolve`, until its next call."
    CONVOLUTION_TAPS = "Each token's additions to a convolution's taps, from `convolve` to `add_convolved`."
    ZEROS = "A row that nothing writes."
    DRAFT_RANKS = "The best rank in each slice of a drafter's logits."
    CANDIDATES = "The selector's candidate tokens."
    CANDIDATE_LOGITS = "The logits of CANDIDATES."
    PREDECESSORS = "The predecessor codebook's rows for CANDIDATES."
    SUCCESSORS = "The successor codebook's rows for CANDIDATES."
