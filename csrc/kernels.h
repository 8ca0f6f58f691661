// What a compiled backend offers: pointers, strides and a table of functions that fill buffers.
// The enums mirror rlfuse/backends/_interface.py.
// There is no code here, so nothing built for one instruction set can leak into another.
#pragma once

#include <cstdint>

namespace rlfuse {

enum class DType : int { none, u8, i32, i64, f16, bf16, f32 };

enum class Estimator : int { none, k1, k2, k3, abs };
enum class Reduction : int { token_mean, seq_mean_token_mean, seq_mean_token_sum, none };
enum class Baseline : int { grpo, dr_grpo, rloo };

// A token operand. A broadcast dimension has stride 0, and an absent operand has no dtype.
struct Matrix {
  const void* data;
  DType dtype;
  int64_t row_stride, column_stride;
};

// `count` rows of `width` adjacent numbers, in runs of `run` rows.
struct Rows {
  void* data;
  DType dtype;
  int64_t count, width, run, run_stride, row_stride;
};

// Padded: `count` rows of `width` tokens. Packed: `count + 1` bounds within `width` tokens.
struct Sequences {
  Matrix bounds;
  int64_t count, width;
};

struct Groups {
  const int64_t *order, *offsets;
  int64_t count;
};

// The rows of a matrix, each of `width` adjacent numbers, which are read as rounded to `rounding`.
struct Table {
  const void* data;
  DType dtype, rounding;
  int64_t width, stride;
};

// `scales`, if given, has each row's own scale.
struct Softmax {
  float squash, scale;
  const float* scales;
};

struct Formula {
  int kind;  // see math/objectives.h
  bool summed, sequence_level;
  Estimator estimator;
  bool straight_through, ratio_weighted;
  Reduction reduction;
};

struct Constants {
  float p0, p1, p2, p3, kl_coef, kl_max;
};

struct AdpoConstants {
  double tau, alpha, tau_min, beta_reward, beta_kl;
  bool drop_failed, length_normalize;
};

struct Denominator {
  Matrix tensor;
  double value;
};

struct TokenInputs {
  Matrix current, old, advantages, reference, weights, mask;
  Sequences sequences;
};

// The sums kept for each sequence, and for each of ADPO's groups. They lie in scratch memory.
struct SequenceSums {
  double loss, tokens, low, high, dual, approx_kl, kl, bad_bounds;
};
struct GroupSums {
  double loss, kept, dropped, tau, drift, rows, tokens, kl;
};

// The TD loss shares out its batch in runs of this many transitions, and keeps sums for each.
constexpr int64_t kTdRun = 1024;
struct TdSums {
  double loss, count, value, target, distance;
};

// Whitening cuts each row into runs of this many tokens. `spread` sums squares about the run's
// mean.
constexpr int64_t kWhitenRun = 4096;
struct WhitenSums {
  double count, total, spread;
};

// A GPU splits rows into fewer than 2 * parallelism parts, and keeps this much scratch for each.
constexpr int kPartFloats = 6;

struct LogprobsForward {
  Rows logits;
  const int64_t* targets;
  const bool* mask;
  Softmax softmax;
  float *logprobs, *entropy, *stats, *parts;
};

struct LogprobsBackward {
  Rows logits;
  const int64_t* targets;
  const bool* mask;
  Softmax softmax;
  const float *stats, *grad_logprobs, *grad_entropy;
  Rows out;
};

struct CountKept {
  Rows logits;
  Softmax softmax;
  const float *stats, *thresholds;
  float* counts;
};

struct SelectKept {
  Rows logits;
  Softmax softmax;
  const float *stats, *thresholds, *uniforms;
  const int64_t *targets, *offsets;
  int32_t* ids;
  float* kept_logits;
};

struct SampledDots {
  Table hidden, weight;
  const int32_t *rows, *ids;
  int64_t count;
  float* out;
};

struct SparseProduct {
  const int64_t* offsets;
  const int32_t* columns;
  const float* values;
  int64_t count, entries;
  Table table;
  bool accumulate;
  float* out;
};

struct FullKlForward {
  Rows logits, ref;
  const bool* mask;
  float scale;
  float *kl, *stats, *parts;
};

struct FullKlBackward {
  Rows logits, ref;
  const bool* mask;
  float scale;
  const float *stats, *grad;
  Rows out;
};

// fp32 rows of a student's or a teacher's logits, with their stats from `logprobs_forward`.
struct Distribution {
  Rows logits;
  Softmax softmax;
  const float* stats;
};

struct DivergenceForward {
  Distribution student, teacher;
  double beta;
  float* sums;
};

struct DivergenceBackward {
  Distribution student, teacher;
  double beta;
  const float *sums, *grad;
  Rows out;
};

struct TokenLoss {
  TokenInputs in;
  Formula formula;
  Constants constants;
  Denominator denominator;
  float *loss, *slopes, *summary;
  SequenceSums* sums;
};

struct GroupAdvantages {
  const void* rewards;
  bool fp64;  // else `rewards` and `out` are fp32
  Groups groups;
  Baseline baseline;
  double eps;
  void* out;
};

struct Gae {
  Matrix rewards, values, next_values, terminated, truncated, mask;
  Sequences sequences;
  double gamma, lam;
  float *advantages, *returns;
};

// `sums` has an entry for each run, and a last one for them all.
struct Whiten {
  Matrix values, mask;
  int64_t rows, width;
  double eps;
  float* out;
  WhitenSums* sums;
};

struct AdpoForward {
  TokenInputs in;
  const float* rewards;
  Groups groups;
  AdpoConstants constants;
  Denominator group_count, token_count;
  float *loss, *row_slopes, *summary;
  SequenceSums* sums;
  GroupSums* group_sums;
};

struct AdpoBackward {
  TokenInputs in;
  const float *row_slopes, *summary, *grad;
  float* out;
};

struct TwinTdLoss {
  Matrix values, next_values, next_logprobs, rewards, terminated, mask, alpha;
  int64_t count;
  float gamma, fixed_alpha;
  Denominator denominator;
  float *loss, *slopes, *summary;
  TdSums* sums;
};

struct Launch {
  int parallelism;  // CPU threads, or the blocks that fill the GPU
  int device;
  uintptr_t stream;
};

struct Kernels {
  void (*logprobs_forward)(const LogprobsForward&, const Launch&);
  void (*logprobs_backward)(const LogprobsBackward&, const Launch&);
  void (*count_kept)(const CountKept&, const Launch&);
  void (*select_kept)(const SelectKept&, const Launch&);
  void (*sampled_dots)(const SampledDots&, const Launch&);
  void (*sparse_product)(const SparseProduct&, const Launch&);
  void (*full_kl_forward)(const FullKlForward&, const Launch&);
  void (*full_kl_backward)(const FullKlBackward&, const Launch&);
  void (*divergence_forward)(const DivergenceForward&, const Launch&);
  void (*divergence_backward)(const DivergenceBackward&, const Launch&);
  void (*token_loss)(const TokenLoss&, const Launch&);
  void (*group_advantages)(const GroupAdvantages&, const Launch&);
  void (*gae)(const Gae&, const Launch&);
  void (*whiten)(const Whiten&, const Launch&);
  void (*adpo_forward)(const AdpoForward&, const Launch&);
  void (*adpo_backward)(const AdpoBackward&, const Launch&);
  void (*twin_td_loss)(const TwinTdLoss&, const Launch&);
};

}  // namespace rlfuse
