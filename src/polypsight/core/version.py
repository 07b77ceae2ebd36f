"""The package version. Raise it when a checkpoint field changes, so that old runs restart."""

VERSION = "0.2.0"
