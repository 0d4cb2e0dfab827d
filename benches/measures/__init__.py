"""Benchmarks of a release build, each beside its peers in the same run."""
