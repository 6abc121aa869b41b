"""A process that tests the visible GPU. If torch cannot use it, print why and exit with 1."""

from harness.utils.device import find_cuda_error
from harness.utils.process import run_and_exit


def main() -> int:
    if error_message := find_cuda_error():
        print(error_message)
        return 1
    return 0


if __name__ == "__main__":
    run_and_exit(main)
