import subprocess
import sys

KERNEL = """
from helper import factor
from stepfeed._jit import kernel

@kernel
def scaled(number):
    return number * factor()

print(scaled(10), sum(scaled.stats.cache_hits.values()))
"""
HELPER = """
from stepfeed._jit import kernel_helper

@kernel_helper
def factor():
    return {}
"""


def test_a_cached_kernel_does_not_outlast_a_change_to_its_helper(tmp_path):
    (tmp_path / "main.py").write_text(KERNEL)
    printed = []
    for factor in (2, 2, 3):
        (tmp_path / "helper.py").write_text(HELPER.format(factor))
        printed.append(
            subprocess.check_output([sys.executable, "-B", tmp_path / "main.py"]).split()
        )
    assert printed == [[b"20", b"0"], [b"20", b"1"], [b"30", b"0"]]
