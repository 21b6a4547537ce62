"""The stand-in refuses what a real driver does. Otherwise the tests that run on it would pass on anything."""

import shutil
import struct
from ctypes import CDLL, addressof, byref, c_uint, c_void_p

import pytest

import stand_in

pytestmark = pytest.mark.skipif(not stand_in.is_available(), reason=stand_in.NEEDS)

SUCCESS, INVALID_VALUE, NOT_SUPPORTED, INVALID_CLUSTER_SIZE = 0, 1, 801, 912
CLUSTER, PDL, MAX_DYNAMIC_SHARED_BYTES = 4, 6, 8


@pytest.fixture
def launch(tmp_path, monkeypatch):
    def launch(architecture, threads=128, shared_kib=0, attribute=None):
        """The status of the first call that fails, in a launch of six CTAs of at most 256 threads."""
        monkeypatch.setenv("STAND_IN_GPUS", str(architecture))
        driver = CDLL(shutil.copy(stand_in.build("13.0") / "libcuda.so.1", tmp_path / "fresh.so"))
        context, kernel = c_void_p(), c_void_p()
        ptx = f".version 8.0 .target sm_{architecture} .entry kernel() .maxntid 256".encode()
        kind, value = attribute or (0, 0)
        record = (c_uint * 18)(kind, 0, value, 1, 1)
        sizes = [6, 1, 1, threads, 1, 1, shared_kib << 10]
        config = struct.pack("7IPPI0P", *sizes, 0, addressof(record), bool(attribute))
        return (
            driver.cuDevicePrimaryCtxRetain(byref(context), 0)
            or driver.cuCtxPushCurrent_v2(context)
            or driver.cuModuleLoadData(byref(kernel), ptx)
            or driver.cuFuncSetAttribute(kernel, MAX_DYNAMIC_SHARED_BYTES, shared_kib << 10)
            or driver.cuLaunchKernelEx(config, kernel, byref(c_void_p()), None)
        )

    return launch


@pytest.mark.parametrize(
    ("architecture", "options", "status"),
    [
        (80, {"shared_kib": 163}, SUCCESS),
        (86, {"shared_kib": 100}, INVALID_VALUE),
        (80, {"threads": 288}, INVALID_VALUE),
        (90, {"attribute": (PDL, 1)}, SUCCESS),
        (89, {"attribute": (PDL, 1)}, NOT_SUPPORTED),
        (90, {"attribute": (CLUSTER, 2)}, SUCCESS),
        (89, {"attribute": (CLUSTER, 2)}, NOT_SUPPORTED),
        (90, {"attribute": (CLUSTER, 4)}, INVALID_CLUSTER_SIZE),
    ],
)
def test_a_launch_keeps_to_the_gpus_limits(launch, architecture, options, status):
    assert launch(architecture, **options) == status


@pytest.mark.parametrize("name", ["cuGraphAddDependencies_v2", "cuEventElapsedTime_v2"])
def test_an_old_driver_lacks_newer_functions(name):
    old, new = (CDLL(stand_in.build(driver) / "libcuda.so.1") for driver in ("12.0", "13.0"))
    assert hasattr(new, name) and not hasattr(old, name)
