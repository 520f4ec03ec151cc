"""nvcc compiles, with no GPU, the FlashInfer modules that we would load for Llama 3 8B in bfloat16 on an H100.

By default it compiles one unit. ASYNCSPEC_COMPILE_ALL=1 compiles one of every module, which takes some minutes.
Only objects are made, since a link needs the driver's library.
"""

import os
import re
import shutil
import subprocess

import pytest

from asyncspec.runners.torch.flashinfer.attention import find_ninja
from tests.models import save_tiny_model
from tests.runners.torch.driving import start

pytestmark = pytest.mark.slow

# Of a model's sizes, only the head's decides which modules are needed.
LLAMA_3 = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 1}
ATTENTION = r"batch_prefill.*dtype_q_bf16.*head_dim_qk_128"
CAUSAL = "batch_prefill_paged.*kernel_mask_1"
# For each module: patterns of its name and of one of its units, and the kernel in that unit that we launch.
UNITS = {
    "fa2": (rf"{ATTENTION}(?!.*sm90)", CAUSAL, b"BatchPrefillWithPagedKVCacheKernel"),
    "fa3": (rf"{ATTENTION}.*sm90", CAUSAL, b"PrefillWithKVCacheKernel"),
    "norm": ("norm", "norm", b"FusedAddRMSNormKernel"),
    "activation": ("silu_and_mul", "silu_and_mul", b"act_and_mul_kernel"),
    "rope": ("rope", "rope", b"BatchQKApplyRotaryPosIdsCosSinCacheKernel"),
    "page": ("page", "page", b"AppendPagedKVCacheKernel"),
}
BY_DEFAULT = "fa2"


@pytest.fixture
def modules(gpu_stand_ins, tmp_path):
    """Those that a real start asks FlashInfer for."""
    start(save_tiny_model(tmp_path, **LLAMA_3), dtype="bfloat16", max_num_batched_tokens=2)
    return gpu_stand_ins.modules


def only(pattern, named):
    (found,) = [value for name, value in named.items() if re.match(pattern, name)]
    return found


def test_every_module_that_we_load_has_a_unit_to_compile(modules):
    assert sorted(only(pattern, modules).name for pattern, *_ in UNITS.values()) == sorted(modules)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("name", UNITS if os.environ.get("ASYNCSPEC_COMPILE_ALL") else [BY_DEFAULT])
def test_nvcc_compiles(modules, name):
    module_name, unit, kernel = UNITS[name]
    module = only(module_name, modules)
    built = only(unit, dict(zip([source.stem for source in module.sources], module.get_object_paths(), strict=True)))
    module.write_ninja()
    find_ninja()
    result = subprocess.run(["ninja", "-v", "-j1", "-C", module.build_dir, built], capture_output=True, text=True)
    if name != BY_DEFAULT and (missing := re.search(r"(cublas|curand)\w*\.h: No such file", result.stdout)):
        pytest.skip(f"needs the headers of {missing[1]}, from the CUDA toolkit or on CPATH")
    assert result.returncode == 0, result.stdout
    compiled = kernel in built.read_bytes()  # apart, or a failure would print the whole file
    assert compiled and "code=sm_90a" in result.stdout
