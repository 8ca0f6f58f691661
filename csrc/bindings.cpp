// DLPack tensors in, pointers and strides out. The Python ops have already checked the shapes.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "cpu/huge_pages.h"
#include "targets.h"

namespace nb = nanobind;

namespace rlfuse {
namespace {

// A DLPack capsule, or None.
using Tensor = nb::ndarray<>;

DType dtype_of(const Tensor& t) {
  if (!t.is_valid()) return DType::none;
  using Code = nb::dlpack::dtype_code;
  const Code code = Code(t.dtype().code);
  const int bits = t.dtype().bits;
  if (code == Code::Float && bits == 32) return DType::f32;
  if (code == Code::Float && bits == 16) return DType::f16;
  if (code == Code::Bfloat && bits == 16) return DType::bf16;
  if (code == Code::Int && bits == 64) return DType::i64;
  if (code == Code::Int && bits == 32) return DType::i32;
  if ((code == Code::Bool || code == Code::UInt) && bits == 8) return DType::u8;
  throw std::invalid_argument("the kernels cannot read this dtype");
}

template <class T>
T* data(const Tensor& t) {
  return t.is_valid() ? static_cast<T*>(t.data()) : nullptr;
}

// Counted from the last dimension. One that is absent or of size 1 broadcasts.
int64_t stride(const Tensor& t, size_t from_end) {
  if (!t.is_valid() || from_end > t.ndim()) return 0;
  return t.shape(t.ndim() - from_end) == 1 ? 0 : t.stride(t.ndim() - from_end);
}

Matrix matrix(const Tensor& t) { return {data<void>(t), dtype_of(t), stride(t, 2), stride(t, 1)}; }

Rows rows(const Tensor& t) {
  const int64_t runs = t.shape(0), run = t.shape(1), width = t.shape(2);
  return {t.data(), dtype_of(t), runs * run, width, run, stride(t, 3), stride(t, 2)};
}

// The number is an index into rlfuse/backends/_compiled.py's `_ROUNDINGS`.
Table table(const Tensor& t, double rounding) {
  constexpr DType kRoundings[] = {DType::f32, DType::bf16, DType::f16};
  return {t.data(), dtype_of(t), kRoundings[int(rounding)], int64_t(t.shape(1)), stride(t, 2)};
}

Softmax softmax(const Tensor& scales, const double* x) {
  return {float(x[0]), float(x[1]), data<float>(scales)};
}

Sequences sequences(const Tensor& lead, const Tensor& bounds) {
  const int64_t count = bounds.is_valid() ? bounds.shape(0) - 1 : lead.shape(0);
  return {matrix(bounds), count, int64_t(lead.shape(1))};
}

TokenInputs token_inputs(const Tensor* t) {
  return {matrix(t[0]), matrix(t[1]), matrix(t[2]),         matrix(t[3]),
          matrix(t[4]), matrix(t[5]), sequences(t[0], t[6])};
}

Groups groups(const Tensor& order, const Tensor& offsets) {
  return {data<int64_t>(order), data<int64_t>(offsets), int64_t(offsets.shape(0)) - 1};
}

// Every kernel is called with its tensors and its numbers, each in the order of its record.
template <class Args, size_t kTensors, size_t kNumbers>
void bind(nb::class_<Kernels>& cls, const char* name,
          void (*Kernels::*kernel)(const Args&, const Launch&),
          Args (*unpack)(const Tensor*, const double*)) {
  cls.def(name, [=](const Kernels& kernels, nb::list capsules,
                    const std::array<double, kNumbers>& numbers, int parallelism, int device,
                    uintptr_t stream) {
    if (capsules.size() != kTensors) throw std::invalid_argument("wrong number of tensors");
    Tensor tensors[kTensors];
    for (size_t i = 0; i < kTensors; ++i) {
      if (!capsules[i].is_none()) tensors[i] = nb::cast<Tensor>(capsules[i]);
    }
    const Args args = unpack(tensors, numbers.data());
    nb::gil_scoped_release release;
    (kernels.*kernel)(args, Launch{parallelism, device, stream});
  });
}

LogprobsForward logprobs_forward(const Tensor* t, const double* x) {
  return {rows(t[0]),        data<int64_t>(t[1]), data<bool>(t[2]),  softmax(t[7], x),
          data<float>(t[3]), data<float>(t[4]),   data<float>(t[5]), data<float>(t[6])};
}

LogprobsBackward logprobs_backward(const Tensor* t, const double* x) {
  return {rows(t[0]),        data<int64_t>(t[1]), data<bool>(t[2]),  softmax(t[7], x),
          data<float>(t[3]), data<float>(t[4]),   data<float>(t[5]), rows(t[6])};
}

CountKept count_kept(const Tensor* t, const double* x) {
  return {rows(t[0]), softmax(t[4], x), data<float>(t[1]), data<float>(t[2]), data<float>(t[3])};
}

SelectKept select_kept(const Tensor* t, const double* x) {
  return {rows(t[0]),          softmax(t[8], x),    data<float>(t[1]),
          data<float>(t[2]),   data<float>(t[3]),   data<int64_t>(t[4]),
          data<int64_t>(t[5]), data<int32_t>(t[6]), data<float>(t[7])};
}

SampledDots sampled_dots(const Tensor* t, const double* x) {
  return {table(t[0], x[0]),   table(t[1], x[0]),      data<int32_t>(t[2]),
          data<int32_t>(t[3]), int64_t(t[3].shape(0)), data<float>(t[4])};
}

SparseProduct sparse_product(const Tensor* t, const double* x) {
  return {data<int64_t>(t[0]),    data<int32_t>(t[1]), data<float>(t[2]), int64_t(t[4].shape(0)),
          int64_t(t[2].shape(0)), table(t[3], x[0]),   x[1] != 0,         data<float>(t[4])};
}

FullKlForward full_kl_forward(const Tensor* t, const double* x) {
  return {rows(t[0]),        rows(t[1]),        data<bool>(t[2]), float(x[0]),
          data<float>(t[3]), data<float>(t[4]), data<float>(t[5])};
}

FullKlBackward full_kl_backward(const Tensor* t, const double* x) {
  return {rows(t[0]),        rows(t[1]),        data<bool>(t[2]), float(x[0]),
          data<float>(t[3]), data<float>(t[4]), rows(t[5])};
}

TokenLoss token_loss(const Tensor* t, const double* x) {
  return {token_inputs(t),
          {Kind(int(x[0])), x[1] != 0, Estimator(int(x[2])), x[3] != 0, x[4] != 0,
           Reduction(int(x[5]))},
          {float(x[6]), float(x[7]), float(x[8]), float(x[9]), float(x[10]), float(x[11])},
          {matrix(t[7]), x[12]},
          data<float>(t[8]),
          data<float>(t[9]),
          data<float>(t[10]),
          data<SequenceSums>(t[11])};
}

GroupAdvantages group_advantages(const Tensor* t, const double* x) {
  return {data<float>(t[0]), groups(t[1], t[2]), Baseline(int(x[0])), x[1], data<float>(t[3])};
}

Gae gae(const Tensor* t, const double* x) {
  return {matrix(t[0]), matrix(t[1]),      matrix(t[2]),          matrix(t[3]),
          matrix(t[4]), matrix(t[5]),      sequences(t[0], t[6]), x[0],
          x[1],         data<float>(t[7]), data<float>(t[8])};
}

Whiten whiten(const Tensor* t, const double* x) {
  return {matrix(t[0]), matrix(t[1]),      int64_t(t[0].shape(0)), int64_t(t[0].shape(1)),
          x[0],         data<float>(t[2]), data<WhitenSums>(t[3])};
}

AdpoForward adpo_forward(const Tensor* t, const double* x) {
  return {token_inputs(t),       data<float>(t[7]),
          groups(t[8], t[9]),    {x[0], x[1], x[2], x[3], x[4], x[5] != 0, x[6] != 0},
          {matrix(t[10]), x[7]}, {matrix(t[11]), x[8]},
          data<float>(t[12]),    data<float>(t[13]),
          data<float>(t[14]),    data<SequenceSums>(t[15]),
          data<GroupSums>(t[16])};
}

AdpoBackward adpo_backward(const Tensor* t, const double*) {
  return {token_inputs(t), data<float>(t[7]), data<float>(t[8]), data<float>(t[9]),
          data<float>(t[10])};
}

TwinTdLoss twin_td_loss(const Tensor* t, const double* x) {
  return {matrix(t[0]),      matrix(t[1]),       matrix(t[2]),         matrix(t[3]),
          matrix(t[4]),      matrix(t[5]),       matrix(t[6]),         int64_t(t[0].shape(1)),
          float(x[0]),       float(x[1]),        {matrix(t[7]), x[2]}, data<float>(t[8]),
          data<float>(t[9]), data<float>(t[10]), data<TdSums>(t[11])};
}

}  // namespace
}  // namespace rlfuse

NB_MODULE(_native, m) {
  using namespace rlfuse;
  nb::class_<Kernels> cls(m, "Kernels");
  bind<LogprobsForward, 8, 2>(cls, "logprobs_forward", &Kernels::logprobs_forward,
                              logprobs_forward);
  bind<LogprobsBackward, 8, 2>(cls, "logprobs_backward", &Kernels::logprobs_backward,
                               logprobs_backward);
  bind<CountKept, 5, 2>(cls, "count_kept", &Kernels::count_kept, count_kept);
  bind<SelectKept, 9, 2>(cls, "select_kept", &Kernels::select_kept, select_kept);
  bind<SampledDots, 5, 1>(cls, "sampled_dots", &Kernels::sampled_dots, sampled_dots);
  bind<SparseProduct, 5, 2>(cls, "sparse_product", &Kernels::sparse_product, sparse_product);
  bind<FullKlForward, 6, 1>(cls, "full_kl_forward", &Kernels::full_kl_forward, full_kl_forward);
  bind<FullKlBackward, 6, 1>(cls, "full_kl_backward", &Kernels::full_kl_backward, full_kl_backward);
  bind<TokenLoss, 12, 13>(cls, "token_loss", &Kernels::token_loss, token_loss);
  bind<GroupAdvantages, 4, 2>(cls, "group_advantages", &Kernels::group_advantages,
                              group_advantages);
  bind<Gae, 9, 2>(cls, "gae", &Kernels::gae, gae);
  bind<Whiten, 4, 1>(cls, "whiten", &Kernels::whiten, whiten);
  bind<AdpoForward, 17, 9>(cls, "adpo_forward", &Kernels::adpo_forward, adpo_forward);
  bind<AdpoBackward, 11, 0>(cls, "adpo_backward", &Kernels::adpo_backward, adpo_backward);
  bind<TwinTdLoss, 12, 3>(cls, "twin_td_loss", &Kernels::twin_td_loss, twin_td_loss);

  m.attr("PART_FLOATS") = kPartFloats;
  m.attr("SUMS_WIDTH") = sizeof(SequenceSums) / sizeof(double);
  static_assert(sizeof(GroupSums) == sizeof(SequenceSums));
  static_assert(sizeof(TdSums) <= sizeof(SequenceSums));
  m.attr("TD_RUN") = kTdRun;
  static_assert(sizeof(WhitenSums) <= sizeof(SequenceSums));
  m.attr("WHITEN_RUN") = kWhitenRun;
  m.def("usable_cpu_kernels", usable_cpu_kernels, nb::rv_policy::reference);
  m.def("cuda_kernels", cuda_kernels, nb::rv_policy::reference);
  m.def("advise_huge_pages", advise_huge_pages);
}
