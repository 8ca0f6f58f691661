import ast
import importlib.util
import inspect
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from nanobind.stubgen import StubGen

import rlfuse
from rlfuse import _native
from rlfuse.backends import _compiled, _interface, _reference, _select


def python(code, cwd):
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def score():
    logits = torch.zeros(2, requires_grad=True)
    return rlfuse.token_logprobs(logits, torch.tensor(0)).logprobs


def test_the_context_beats_the_environment_and_is_per_thread(monkeypatch):
    assert (rlfuse.active_backend("cpu"), rlfuse.active_backend("meta")) == ("cpu", "reference")
    monkeypatch.setenv("RLFUSE_BACKEND", "reference")
    elsewhere = []
    with rlfuse.use_backend("auto"):
        assert rlfuse.active_backend(torch.device("cpu")) == "cpu"
        thread = threading.Thread(target=lambda: elsewhere.append(rlfuse.active_backend("cpu")))
        thread.start()
        thread.join()
    assert elsewhere == ["reference"] == [rlfuse.active_backend("cpu")]


def test_backward_uses_the_backend_of_forward(monkeypatch):
    calls = []
    spy = staticmethod(lambda *args: calls.append(args))
    monkeypatch.setattr(_reference.ReferenceBackend, "logprobs_backward", spy)
    fused = score()
    with rlfuse.use_backend("reference"):
        plain = score()
        fused.backward()
    assert not calls
    plain.backward()
    assert len(calls) == 1


def test_unknown_names_are_refused(monkeypatch):
    with (
        pytest.raises(ValueError, match=r"backend must be one of.*'gpu'"),
        rlfuse.use_backend("gpu"),
    ):
        pass
    monkeypatch.setenv("RLFUSE_CPU_ISA", "sse")
    with pytest.raises(ValueError, match=r"RLFUSE_CPU_ISA must be.*baseline"):
        score()
    monkeypatch.setenv("RLFUSE_BACKEND", "fast")
    with pytest.raises(ValueError, match="RLFUSE_BACKEND must be"):
        score()


@pytest.mark.parametrize("name", ["cpu", "triton", "cuda"])
def test_a_named_backend_that_cannot_run_raises(name):
    x = torch.zeros(2, device="meta")
    with rlfuse.use_backend(name), pytest.raises(RuntimeError, match="cannot run on meta"):
        rlfuse.token_kl(x, x)


def test_a_gpu_without_triton_takes_cuda_or_warns_once(monkeypatch):
    assert rlfuse.active_backend("cuda") == "triton"
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    try:
        if _compiled.has_cuda():
            _select._automatic.cache_clear()
            assert rlfuse.active_backend("cuda") == "cuda"
        monkeypatch.setattr(_compiled, "has_cuda", lambda: False)
        _select._automatic.cache_clear()
        with pytest.warns(UserWarning, match=r"rlfuse\[gpu\]") as caught:
            assert [rlfuse.active_backend("cuda") for _ in range(2)] == ["reference"] * 2
        assert len(caught) == 1
    finally:
        _select._automatic.cache_clear()


def declarations(stub):
    """Each function's arguments and result, whatever the file's formatting and order."""
    functions = (x for x in ast.walk(ast.parse(stub)) if isinstance(x, ast.FunctionDef))
    return {x.name: (ast.unparse(x.args), ast.unparse(x.returns)) for x in functions}


def test_the_stub_is_the_bindings():
    generator = StubGen(_native)
    generator.put(_native)
    stub = Path(rlfuse.__file__).with_name("_native.pyi").read_text()
    assert declarations(stub) == declarations(generator.get()), "run `make format`"


def test_the_bindings_take_the_interfaces_arguments():
    def names(cls):
        return {name for name in vars(cls) if not name.startswith("_")}

    assert names(_native.Kernels) == names(_interface.Backend)
    for name in names(_native.Kernels):
        bound = ast.parse(f"def {getattr(_native.Kernels, name).__doc__}: ...").body[0].args.args
        expected = inspect.signature(getattr(_interface.Backend, name)).parameters
        assert [argument.arg for argument in bound] == [*expected, "launch"]


def test_a_formula_that_was_not_built_is_an_error():
    class Unbuilt(rlfuse.Objective):
        def _code(self):
            return rlfuse.PPO()._code()._replace(kind="unbuilt")

    x = torch.zeros(2)
    with pytest.raises(ValueError, match="built without the formula unbuilt"):
        rlfuse.policy_loss(x, x, x, objective=Unbuilt())


def test_the_widest_instruction_set_is_the_default():
    best = _compiled.cpu_isa()
    capability = torch.backends.cpu.get_cpu_capability()
    assert best == {"AVX512": "avx512", "AVX2": "avx2"}.get(capability, "baseline")


def test_a_loss_needs_nothing_but_torch_and_one_openmp_runtime(tmp_path):
    code = """
import importlib.util, sys, torch, rlfuse
x = torch.zeros(64, 4096, requires_grad=True)
rlfuse.policy_loss(x, None, x).loss.backward()
print([m for m in ("ray", "triton", "transformers", "torch._dynamo") if m in sys.modules])
print(importlib.util.find_spec("triton_kernels"))
if sys.platform == "linux":
    assert len({line.split()[-1] for line in open("/proc/self/maps") if "omp.so" in line}) <= 1
"""
    assert python(code, tmp_path).split() == ["[]", "None"]


@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_a_gpus_backend_in_the_environment_leaves_cpu_tensors_to_the_cpu(monkeypatch, name):
    monkeypatch.setenv("RLFUSE_BACKEND", name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert rlfuse.active_backend("cpu") == "cpu"
    assert rlfuse.group_advantages(torch.tensor([1.0, 0.0]), 2)[0] > 0
    with rlfuse.use_backend("cuda"), pytest.raises(RuntimeError, match="cannot run on cpu"):
        rlfuse.active_backend("cpu")
