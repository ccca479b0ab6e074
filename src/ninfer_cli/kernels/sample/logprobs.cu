// The logprobs of a sampled token and of the top ones, as `Logprobs` in ops/batch.py defines them.
//
// Parameters: TOKENIZER_SIZE, STRIDE (of a row of scores), MAX_TOP_LOGPROBS.
// Grid: (samples).

#include "sample/logprobs.cuh"

struct Shared {
  TopK top_k;
  float sums[THREADS / WARP];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS)
    sample_logprobs(const Sample* samples, const float* all_scores, const u64* slice_ranks, const int* tokens,
                    Logprobs* all_logprobs) {
  pdl_wait();
  Shared& shared = shared_memory<Shared>();
  const Sample sample = samples[blockIdx.x];
  const float* scores = all_scores + u64(blockIdx.x) * STRIDE;
  const int token = tokens[blockIdx.x];
  Logprobs& logprobs = all_logprobs[blockIdx.x];
  if (sample.top_logprobs == NO_LOGPROBS || token < 0) {
    logprobs.count = NO_LOGPROBS;
    return;
  }
  shared.top_k.load(slice_ranks + blockIdx.x * SLICES);
  const float temperature = sample.temperature == 0.0f ? 1.0f : sample.temperature;
  write_logprobs(logprobs, scores, token, sample.top_logprobs, temperature, shared.top_k, shared.sums);
}
