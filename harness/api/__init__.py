"""The operations behind the public functions of `harness` and the commands of `harness.cli`."""
