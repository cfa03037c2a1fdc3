"""relight against TorchServe, mosec and LitServe. Run `make benchmark`."""
