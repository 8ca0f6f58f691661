// Each kernel takes the arguments of the `Backend` method of its name in
// rlfuse/backends/_interface.py, and a `launch`. Records are read by the names of their fields, and
// tensors through DLPack. The Python ops have already checked the shapes.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "cpu/huge_pages.h"
#include "targets.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace rlfuse {
namespace {

// Python objects, under the names that they have in _native.pyi.
namespace py {
bool unchecked(PyObject*) { return true; }
#define RLFUSE_PYTHON_TYPE(Type, name)                   \
  class Type : public nb::object {                       \
    NB_OBJECT_DEFAULT(Type, nb::object, name, unchecked) \
  }
#define RLFUSE_PYTHON_RECORD(Type) RLFUSE_PYTHON_TYPE(Type, "rlfuse.backends._interface." #Type)
RLFUSE_PYTHON_TYPE(Tensor, "torch.Tensor");
RLFUSE_PYTHON_TYPE(Dtype, "torch.dtype");
RLFUSE_PYTHON_RECORD(AdpoConstants);
RLFUSE_PYTHON_RECORD(Constants);
RLFUSE_PYTHON_RECORD(Denominator);
RLFUSE_PYTHON_RECORD(Distribution);
RLFUSE_PYTHON_RECORD(Formula);
RLFUSE_PYTHON_RECORD(GaeInputs);
RLFUSE_PYTHON_RECORD(Groups);
RLFUSE_PYTHON_RECORD(Launch);
RLFUSE_PYTHON_RECORD(Softmax);
RLFUSE_PYTHON_RECORD(SparseRows);
RLFUSE_PYTHON_RECORD(TdInputs);
RLFUSE_PYTHON_RECORD(TokenInputs);
}  // namespace py

// Looked up at import, and kept for good.
struct {
  nb::handle to_dlpack, uint8, float16, bfloat16;
} torch;

// The field `name` of a record. Its key is made once, as small losses are called often.
#define FIELD(record, name)                                          \
  nb::getattr(record, [] {                                           \
    static const nb::handle key = PyUnicode_InternFromString(#name); \
    return key;                                                      \
  }())

using Array = nb::ndarray<>;

// The caller holds the tensor until the kernel returns, so its pointer outlives this view.
Array view(nb::handle tensor) {
  return tensor.is_none() ? Array() : nb::cast<Array>(torch.to_dlpack(tensor));
}

template <class T>
T* data(nb::handle tensor) {
  return tensor.is_none() ? nullptr : static_cast<T*>(view(tensor).data());
}

int64_t size(nb::handle tensor, int dimension) {
  return nb::cast<int64_t>(FIELD(tensor, shape)[dimension]);
}

double number(nb::handle x) { return nb::cast<double>(x); }

DType dtype_of(const Array& t) {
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

// Counted from the last dimension. One that is absent or of size 1 broadcasts.
int64_t stride(const Array& t, size_t from_end) {
  if (!t.is_valid() || from_end > t.ndim()) return 0;
  return t.shape(t.ndim() - from_end) == 1 ? 0 : t.stride(t.ndim() - from_end);
}

Matrix matrix(nb::handle tensor) {
  const Array t = view(tensor);
  return {t.is_valid() ? t.data() : nullptr, dtype_of(t), stride(t, 2), stride(t, 1)};
}

Rows rows(nb::handle tensor) {
  const Array t = view(tensor);
  const int64_t runs = t.shape(0), run = t.shape(1), width = t.shape(2);
  return {t.data(), dtype_of(t), runs * run, width, run, stride(t, 3), stride(t, 2)};
}

Table table(nb::handle tensor, nb::handle rounding) {
  const Array t = view(tensor);
  const DType rounded = rounding.is(torch.bfloat16)  ? DType::bf16
                        : rounding.is(torch.float16) ? DType::f16
                                                     : DType::f32;
  return {t.data(), dtype_of(t), rounded, int64_t(t.shape(1)), stride(t, 2)};
}

Sequences sequences(nb::handle lead, nb::handle bounds) {
  return {matrix(bounds), bounds.is_none() ? size(lead, 0) : size(bounds, 0) - 1, size(lead, 1)};
}

Softmax read(const py::Softmax& x) {
  const auto [scales, squash, scale] =
      nb::cast<std::tuple<nb::object, float, float>>(FIELD(x, parts)());
  return {squash, scale, data<float>(scales)};
}

Distribution read(const py::Distribution& x) {
  return {rows(FIELD(x, logits)), read(nb::borrow<py::Softmax>(FIELD(x, softmax))),
          data<float>(FIELD(x, stats))};
}

TokenInputs read(const py::TokenInputs& x) {
  return {matrix(FIELD(x, current)),
          matrix(FIELD(x, old)),
          matrix(FIELD(x, advantages)),
          matrix(FIELD(x, reference)),
          matrix(FIELD(x, weights)),
          matrix(FIELD(x, mask)),
          sequences(FIELD(x, current), FIELD(x, cu_seqlens))};
}

Groups read(const py::Groups& x) {
  const nb::object offsets = FIELD(x, offsets);
  return {data<int64_t>(FIELD(x, order)), data<int64_t>(offsets), size(offsets, 0) - 1};
}

Denominator read(const py::Denominator& x) {
  return {matrix(FIELD(x, tensor)), number(FIELD(x, value))};
}

Formula read(const py::Formula& x) {
  const std::string name = nb::cast<std::string>(FIELD(x, kind));
  const int kind = baseline::find_kind(name.c_str());
  if (kind < 0) throw std::invalid_argument("the kernels were built without the formula " + name);
  return {kind,
          number(FIELD(x, summed)) != 0,
          number(FIELD(x, sequence_level)) != 0,
          Estimator(nb::cast<int>(FIELD(x, estimator))),
          number(FIELD(x, straight_through)) != 0,
          number(FIELD(x, ratio_weighted)) != 0,
          Reduction(nb::cast<int>(FIELD(x, reduction)))};
}

Constants read(const py::Constants& x) {
  return {float(number(FIELD(x, p0))),      float(number(FIELD(x, p1))),
          float(number(FIELD(x, p2))),      float(number(FIELD(x, p3))),
          float(number(FIELD(x, kl_coef))), float(number(FIELD(x, kl_max)))};
}

AdpoConstants read(const py::AdpoConstants& x) {
  return {number(FIELD(x, tau)),
          number(FIELD(x, alpha)),
          number(FIELD(x, tau_min)),
          number(FIELD(x, beta_reward)),
          number(FIELD(x, beta_kl)),
          number(FIELD(x, drop_failed)) != 0,
          number(FIELD(x, length_normalize)) != 0};
}

// One run of a kernel, which holds its scratch memory.
class Call {
 public:
  explicit Call(const py::Launch& x)
      : launch_{nb::cast<int>(FIELD(x, parallelism)), nb::cast<int>(FIELD(x, device)),
                nb::cast<uintptr_t>(FIELD(x, stream))},
        splits_rows_(nb::cast<bool>(FIELD(x, splits_rows))) {}

  // From torch's allocator, on `like`'s device, so that it is safe to free on a GPU's stream.
  template <class T>
  T* scratch(nb::handle like, int64_t count) {
    held_.push_back(FIELD(like, new_empty)(count * sizeof(T), "dtype"_a = torch.uint8));
    return data<T>(held_.back());
  }

  float* row_parts(nb::handle logits) {
    return splits_rows_ ? scratch<float>(logits, 2 * launch_.parallelism * kPartFloats) : nullptr;
  }

  template <class Args>
  void operator()(void (*kernel)(const Args&, const Launch&), const Args& args) const {
    nb::gil_scoped_release release;
    kernel(args, launch_);
  }

 private:
  Launch launch_;
  bool splits_rows_;
  std::vector<nb::object> held_;
};

int64_t runs_of(int64_t count, int64_t run) { return (count + run - 1) / run; }

using py::Tensor;

void bind_vocabulary(nb::class_<Kernels>& cls) {
  cls.def(
      "logprobs_forward",
      [](const Kernels& k, Tensor logits, Tensor targets, Tensor mask, py::Softmax softmax,
         Tensor logprobs, Tensor entropy, Tensor stats, py::Launch launch) {
        Call call(launch);
        call(k.logprobs_forward, {rows(logits), data<int64_t>(targets), data<bool>(mask),
                                  read(softmax), data<float>(logprobs), data<float>(entropy),
                                  data<float>(stats), call.row_parts(logits)});
      },
      "logits"_a, "targets"_a, "mask"_a, "softmax"_a, "logprobs"_a, "entropy"_a.none(), "stats"_a,
      "launch"_a);
  cls.def(
      "logprobs_backward",
      [](const Kernels& k, Tensor logits, Tensor targets, Tensor mask, py::Softmax softmax,
         Tensor stats, Tensor grad_logprobs, Tensor grad_entropy, Tensor out, py::Launch launch) {
        Call call(launch);
        call(k.logprobs_backward, {rows(logits), data<int64_t>(targets), data<bool>(mask),
                                   read(softmax), data<float>(stats), data<float>(grad_logprobs),
                                   data<float>(grad_entropy), rows(out)});
      },
      "logits"_a, "targets"_a, "mask"_a, "softmax"_a, "stats"_a, "grad_logprobs"_a,
      "grad_entropy"_a.none(), "out"_a, "launch"_a);
  cls.def(
      "full_kl_forward",
      [](const Kernels& k, Tensor logits, Tensor ref, Tensor mask, float scale, Tensor kl,
         Tensor stats, py::Launch launch) {
        Call call(launch);
        call(k.full_kl_forward, {rows(logits), rows(ref), data<bool>(mask), scale, data<float>(kl),
                                 data<float>(stats), call.row_parts(logits)});
      },
      "logits"_a, "ref"_a, "mask"_a, "scale"_a, "kl"_a, "stats"_a, "launch"_a);
  cls.def(
      "full_kl_backward",
      [](const Kernels& k, Tensor logits, Tensor ref, Tensor mask, float scale, Tensor stats,
         Tensor grad, Tensor out, py::Launch launch) {
        Call call(launch);
        call(k.full_kl_backward, {rows(logits), rows(ref), data<bool>(mask), scale,
                                  data<float>(stats), data<float>(grad), rows(out)});
      },
      "logits"_a, "ref"_a, "mask"_a, "scale"_a, "stats"_a, "grad"_a, "out"_a, "launch"_a);
  cls.def(
      "divergence_forward",
      [](const Kernels& k, py::Distribution student, py::Distribution teacher, double beta,
         Tensor sums, py::Launch launch) {
        Call call(launch);
        call(k.divergence_forward, {read(student), read(teacher), beta, data<float>(sums)});
      },
      "student"_a, "teacher"_a, "beta"_a, "sums"_a, "launch"_a);
  cls.def(
      "divergence_backward",
      [](const Kernels& k, py::Distribution student, py::Distribution teacher, double beta,
         Tensor sums, Tensor grad, Tensor out, py::Launch launch) {
        Call call(launch);
        call(k.divergence_backward,
             {read(student), read(teacher), beta, data<float>(sums), data<float>(grad), rows(out)});
      },
      "student"_a, "teacher"_a, "beta"_a, "sums"_a, "grad"_a, "out"_a, "launch"_a);
}

void bind_sparse(nb::class_<Kernels>& cls) {
  cls.def(
      "count_kept",
      [](const Kernels& k, Tensor logits, py::Softmax softmax, Tensor stats, Tensor thresholds,
         Tensor counts, py::Launch launch) {
        Call call(launch);
        call(k.count_kept, {rows(logits), read(softmax), data<float>(stats),
                            data<float>(thresholds), data<float>(counts)});
      },
      "logits"_a, "softmax"_a, "stats"_a, "thresholds"_a, "counts"_a, "launch"_a);
  cls.def(
      "select_kept",
      [](const Kernels& k, Tensor logits, py::Softmax softmax, Tensor stats, Tensor thresholds,
         Tensor uniforms, Tensor targets, Tensor offsets, Tensor ids, Tensor kept_logits,
         py::Launch launch) {
        Call call(launch);
        call(k.select_kept, {rows(logits), read(softmax), data<float>(stats),
                             data<float>(thresholds), data<float>(uniforms), data<int64_t>(targets),
                             data<int64_t>(offsets), data<int32_t>(ids), data<float>(kept_logits)});
      },
      "logits"_a, "softmax"_a, "stats"_a, "thresholds"_a, "uniforms"_a, "targets"_a, "offsets"_a,
      "ids"_a, "kept_logits"_a, "launch"_a);
  cls.def(
      "sampled_dots",
      [](const Kernels& k, Tensor hidden, Tensor weight, Tensor rows, Tensor ids, Tensor out,
         py::Launch launch) {
        const nb::object rounding = FIELD(hidden, dtype);
        Call call(launch);
        call(k.sampled_dots, {table(hidden, rounding), table(weight, rounding), data<int32_t>(rows),
                              data<int32_t>(ids), size(ids, 0), data<float>(out)});
      },
      "hidden"_a, "weight"_a, "rows"_a, "ids"_a, "out"_a, "launch"_a);
  cls.def(
      "sparse_product",
      [](const Kernels& k, py::SparseRows sparse, Tensor dense, py::Dtype rounding, bool accumulate,
         Tensor out, py::Launch launch) {
        const nb::object values = FIELD(sparse, values);
        Call call(launch);
        call(k.sparse_product,
             {data<int64_t>(FIELD(sparse, offsets)), data<int32_t>(FIELD(sparse, columns)),
              data<float>(values), size(out, 0), size(values, 0), table(dense, rounding),
              accumulate, data<float>(out)});
      },
      "sparse"_a, "table"_a, "rounding"_a, "accumulate"_a, "out"_a, "launch"_a);
}

void bind_losses(nb::class_<Kernels>& cls) {
  cls.def(
      "token_loss",
      [](const Kernels& k, py::TokenInputs inputs, py::Formula formula, py::Constants constants,
         py::Denominator denominator, Tensor loss, Tensor slopes, Tensor summary,
         py::Launch launch) {
        const TokenInputs in = read(inputs);
        Call call(launch);
        call(k.token_loss, {in, read(formula), read(constants), read(denominator),
                            data<float>(loss), data<float>(slopes), data<float>(summary),
                            call.scratch<SequenceSums>(summary, in.sequences.count)});
      },
      "inputs"_a, "formula"_a, "constants"_a, "denominator"_a, "loss"_a, "slopes"_a.none(),
      "summary"_a, "launch"_a);
  cls.def(
      "adpo_forward",
      [](const Kernels& k, py::TokenInputs inputs, Tensor rewards, py::Groups groups,
         py::AdpoConstants constants, py::Denominator group_count, py::Denominator token_count,
         Tensor loss, Tensor row_slopes, Tensor summary, py::Launch launch) {
        const TokenInputs in = read(inputs);
        const Groups found = read(groups);
        Call call(launch);
        call(k.adpo_forward,
             {in, data<float>(rewards), found, read(constants), read(group_count),
              read(token_count), data<float>(loss), data<float>(row_slopes), data<float>(summary),
              call.scratch<SequenceSums>(summary, in.sequences.count),
              call.scratch<GroupSums>(summary, found.count)});
      },
      "inputs"_a, "rewards"_a, "groups"_a, "constants"_a, "group_count"_a, "token_count"_a,
      "loss"_a, "row_slopes"_a, "summary"_a, "launch"_a);
  cls.def(
      "adpo_backward",
      [](const Kernels& k, py::TokenInputs inputs, Tensor row_slopes, Tensor summary, Tensor grad,
         Tensor out, py::Launch launch) {
        Call call(launch);
        call(k.adpo_backward, {read(inputs), data<float>(row_slopes), data<float>(summary),
                               data<float>(grad), data<float>(out)});
      },
      "inputs"_a, "row_slopes"_a, "summary"_a, "grad"_a, "out"_a, "launch"_a);
  cls.def(
      "twin_td_loss",
      [](const Kernels& k, py::TdInputs x, float gamma, float fixed_alpha,
         py::Denominator denominator, Tensor loss, Tensor slopes, Tensor summary,
         py::Launch launch) {
        const int64_t count = size(FIELD(x, values), 1);
        Call call(launch);
        call(k.twin_td_loss,
             {matrix(FIELD(x, values)), matrix(FIELD(x, next_values)),
              matrix(FIELD(x, next_logprobs)), matrix(FIELD(x, rewards)),
              matrix(FIELD(x, terminated)), matrix(FIELD(x, mask)), matrix(FIELD(x, alpha)), count,
              gamma, fixed_alpha, read(denominator), data<float>(loss), data<float>(slopes),
              data<float>(summary), call.scratch<TdSums>(summary, runs_of(count, kTdRun))});
      },
      "inputs"_a, "gamma"_a, "fixed_alpha"_a, "denominator"_a, "loss"_a, "slopes"_a.none(),
      "summary"_a, "launch"_a);
}

void bind_advantages(nb::class_<Kernels>& cls) {
  cls.def(
      "group_advantages",
      [](const Kernels& k, Tensor rewards, py::Groups groups, int baseline, double eps, Tensor out,
         py::Launch launch) {
        const Array given = view(rewards);
        Call call(launch);
        call(k.group_advantages, {given.data(), given.dtype().bits == 64, read(groups),
                                  Baseline(baseline), eps, data<void>(out)});
      },
      "rewards"_a, "groups"_a, "baseline"_a, "eps"_a, "out"_a, "launch"_a);
  cls.def(
      "gae",
      [](const Kernels& k, py::GaeInputs x, double gamma, double lam, Tensor advantages,
         Tensor returns, py::Launch launch) {
        Call call(launch);
        call(k.gae,
             {matrix(FIELD(x, rewards)), matrix(FIELD(x, values)), matrix(FIELD(x, next_values)),
              matrix(FIELD(x, terminated)), matrix(FIELD(x, truncated)), matrix(FIELD(x, mask)),
              sequences(FIELD(x, rewards), FIELD(x, cu_seqlens)), gamma, lam,
              data<float>(advantages), data<float>(returns)});
      },
      "inputs"_a, "gamma"_a, "lam"_a, "advantages"_a, "returns"_a, "launch"_a);
  cls.def(
      "whiten",
      [](const Kernels& k, Tensor values, Tensor mask, double eps, Tensor out, py::Launch launch) {
        const int64_t count = size(values, 0), width = size(values, 1);
        Call call(launch);
        call(k.whiten, {matrix(values), matrix(mask), count, width, eps, data<float>(out),
                        call.scratch<WhitenSums>(out, count * runs_of(width, kWhitenRun) + 1)});
      },
      "values"_a, "mask"_a.none(), "eps"_a, "out"_a, "launch"_a);
}

}  // namespace
}  // namespace rlfuse

NB_MODULE(_native, m) {
  using namespace rlfuse;
  const auto keep = [](const char* module, const char* name) {
    return nb::getattr(nb::module_::import_(module), name).release();
  };
  torch = {keep("torch.utils.dlpack", "to_dlpack"), keep("torch", "uint8"),
           keep("torch", "float16"), keep("torch", "bfloat16")};

  nb::class_<Kernels> cls(m, "Kernels");
  bind_vocabulary(cls);
  bind_sparse(cls);
  bind_losses(cls);
  bind_advantages(cls);
  m.def("usable_cpu_kernels", usable_cpu_kernels, nb::rv_policy::reference);
  m.def("cuda_kernels", cuda_kernels, nb::rv_policy::reference);
  m.def("advise_huge_pages", advise_huge_pages, "address"_a, "size"_a);
}
