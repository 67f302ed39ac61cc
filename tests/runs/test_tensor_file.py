import os
import resource
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

from osic_jax.runs.tensor_file import write_tensors


def test_a_transposed_array_comes_back_and_the_file_follows_the_umask(tmp_path):
    weights = np.arange(6, dtype=np.float32).reshape(2, 3).T
    before = os.umask(0o027)
    try:
        write_tensors(tmp_path / "new/w.safetensors", {"w": weights})
    finally:
        os.umask(before)
    (file,) = (tmp_path / "new").iterdir()
    np.testing.assert_array_equal(safetensors.numpy.load_file(file)["w"], weights)
    assert file.stat().st_mode & 0o777 == 0o640


def test_writing_makes_no_copy_in_memory(tmp_path):
    weights = np.ones(2**21, np.float32)
    tracemalloc.start()
    try:
        write_tensors(tmp_path / "w.safetensors", {"w": weights})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < weights.nbytes / 2


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    file = tmp_path / "w.safetensors"
    file.write_bytes(b"old")
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, hard))
    try:
        with pytest.raises(OSError, match=r"Could not write w\.safetensors.*too large"):
            write_tensors(file, {"w": np.ones(2**20, np.float32)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
